import json

import pytest
import torch
from safetensors.torch import load_file
from synthetic import read_lines, write_manifest

import legato
from legato import LegatoError

SMALL = {"model.width": 16, "train.steps": 2, "batch.seconds": 6}
STILL = SMALL | {"optimizer.rate": 1e-12}


def weights(run):
    return load_file(run / "model/weights.safetensors")


@pytest.fixture(scope="module")
def source(store, tmp_path_factory):
    legato.train("deepspeech-tiny", store, out=(out := tmp_path_factory.mktemp("source")), settings=SMALL)
    return out


@pytest.fixture(scope="module")
def foreign(manifest):
    rows = [row | {"text": row["text"].replace("a", "ɔ")} for row in read_lines(manifest)]
    return write_manifest(manifest.with_name("foreign.jsonl"), rows)


def test_rows_of_shared_symbols_follow_them_into_a_new_alphabet(source, foreign, tmp_path, logged):
    legato.train("deepspeech-tiny", foreign, out=tmp_path, settings=STILL | {"seed": 1}, init=source)
    old, new = (["", *json.loads((run / "model/alphabet.json").read_text())] for run in (source, tmp_path))
    assert set(new) - set(old) == {"ɔ"} and old.index("d") != new.index("d")
    for symbol in set(old) & set(new):
        rows = (
            weights(tmp_path)["output.weight"][new.index(symbol)],
            weights(source)["output.weight"][old.index(symbol)],
        )
        torch.testing.assert_close(*rows)
    assert "Reset: the rows of 1 symbol ('ɔ')" in logged.text
    assert "Not used: the rows of 1 symbol ('a')" in logged.text


def test_the_top_is_reset_and_the_bottom_frozen_also_after_resuming(source, store, tmp_path, logged):
    settings = SMALL | {"seed": 1, "init.drop_source_layers": 3, "init.freeze": 2}
    for steps in 2, 4:
        legato.train(
            "deepspeech-tiny", store, out=tmp_path, settings=settings | {"train.steps": steps}, init=source
        )
    moved = {name: float((w - weights(source)[name]).abs().max()) for name, w in weights(tmp_path).items()}
    assert moved["before.1.weight"] == 0 < moved["before.2.weight"] < 0.05 < moved["lstm.weight_hh_l0"]
    assert "parameters in lstm, after, output" in logged.text
    assert "parameters in before.0 to 1" in logged.text


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({"model.width": 24}, True, r"before.0.weight is \(16, \d+\) there"),
        ({"init.drop_source_layers": 6}, True, "has 6 layers"),
        ({"init.drop_source_layers": 2, "init.freeze": 5}, True, "at random weights"),
        ({"init.freeze": 1}, False, "Give --init"),
    ],
)
def test_nothing_is_loaded_in_part(source, store, tmp_path, settings, given, message):
    with pytest.raises(LegatoError, match=message):
        legato.train(
            "deepspeech-tiny", store, out=tmp_path, settings=SMALL | settings, init=source if given else None
        )
