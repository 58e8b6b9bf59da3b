from pathlib import Path

import pytest
from synthetic import read_lines

import legato

pytest.importorskip("TTS")

EXAMPLE = Path(__file__).parents[2] / "examples" / "coqui.py"


@pytest.mark.parametrize(
    ("name", "term", "steps"), [("vits", "loss_optimizer_1", 50), ("glow_tts", "loss", 150)]
)
def test_the_loss_falls_on_two_ranks_whose_weights_stay_equal(corpora, tmp_path, name, term, steps):
    """At step 20 and at each checkpoint, the loop refuses ranks that differ."""
    settings = {
        "train.steps": steps,
        "batch.seconds": 20,
        "log.every": steps // 5,
        "precision": "fp32",
    }
    summary = legato.train(
        f"{EXAMPLE}:{name}", corpora / "ljspeech", out=tmp_path, settings=settings, ranks=2
    )
    first, *_, last = read_lines(tmp_path / "metrics.jsonl")
    assert last[term] < 0.9 * first[term] and summary["skipped"] == 0
