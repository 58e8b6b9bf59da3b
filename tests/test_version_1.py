"""What the first release stored must open in every later one. Never write tests/data/version-1 again."""

import json
import shutil
from pathlib import Path

import pytest
from synthetic import read_lines

import legato
from legato.recipes.loading import load_recipe

STORED = Path(__file__).parent / "data" / "version-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def old(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "old"))


@pytest.mark.parametrize("name", ["pcm.store", "flac.store"])
def test_the_store_is_whole(old, name):
    (store := legato.Store(old / name)).verify()
    clips = [
        [
            clip.id,
            clip.text,
            clip.speaker,
            clip.extra,
            int(abs(store.read([clip.position])[0].astype(int)).sum()),
        ]
        for clip in store
    ]
    assert clips == EXPECTED["clips"]


def test_the_recogniser_hears_the_same(old):
    model, store = legato.load(old / "run"), legato.Store(old / "pcm.store")
    assert [model.transcribe(clip.audio()) for clip in store] == [clip.text for clip in store]
    assert model.evaluate(store)["loss"] == pytest.approx(EXPECTED["loss"], rel=1e-2)


@pytest.mark.parametrize("name", ["tacotron2", "xtts"])
def test_a_voice_scores_the_same(old, name):
    assert legato.load(old / name).evaluate(old / "22050.store")["loss"] == pytest.approx(
        EXPECTED[name], rel=1e-3
    )


def test_the_run_resumes_with_the_same_next_update(old):
    steps = load_recipe(old / "run" / "recipe.yaml").train.steps
    legato.train(
        old / "run" / "recipe.yaml", old / "pcm.store", out=old / "run", settings={"train.steps": steps + 2}
    )
    last = read_lines(old / "run" / "metrics.jsonl")[-1]
    assert last["step"] == steps + 2 and last["loss"] == pytest.approx(EXPECTED["next_loss"], rel=2e-2)


@pytest.mark.parametrize("name", ["run", "doctor"])
def test_the_trace_gives_a_report(old, cli, name):
    report = json.loads(cli("report", old / name, "--json").out)
    assert [report["steps"], report["ranks"]] == EXPECTED[f"{name}_report"]
    assert name == "run" or report["findings"][0]["kind"] == EXPECTED["finding"]
