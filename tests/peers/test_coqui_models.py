from pathlib import Path

import pytest
from synthetic import read_lines

import legato

pytest.importorskip("TTS")

EXAMPLE = Path(__file__).parents[2] / "examples" / "coqui.py"


@pytest.mark.parametrize(("name", "term"), [("vits", "loss_optimizer_1"), ("glow_tts", "loss")])
def test_the_loss_falls_on_two_ranks_whose_weights_stay_equal(corpora, tmp_path, name, term):
    """At step 20 and at each checkpoint, the loop refuses ranks that differ."""
    settings = {
        "train.steps": 30,
        "batch.seconds": 20,
        "log.every": 5,
        "checkpoint.every": 15,
        "precision": "fp32",
    }
    summary = legato.train(
        f"{EXAMPLE}:{name}", corpora / "ljspeech", out=tmp_path, settings=settings, ranks=2
    )
    _, second, *_, last = read_lines(tmp_path / "metrics.jsonl")
    print(second[term], last[term])
    assert last[term] < 0.9 * second[term] and summary["skipped"] == 0
