"""Both Conformer-S recipes on every visible GPU: speed and waiting. It needs no peer."""

import sys

import torch

from benchmarks.commands import run_legato
from benchmarks.common import announce, corpus, print_table, scratch
from legato.trace.events import Cause, read_events

RECIPES = "conformer-ctc", "conformer-transducer"
SECONDS_PER_GPU, WARM_UP, STEPS = 400, 20, 100


def main() -> None:
    if not (gpus := torch.cuda.device_count()):
        sys.exit("This benchmark needs an NVIDIA GPU.")
    announce(f"Conformer-S on {gpus} x {torch.cuda.get_device_name()}, {SECONDS_PER_GPU} s each", "torch")
    rows = []
    with scratch() as folder:
        for recipe in RECIPES:
            settings = f"batch.seconds={SECONDS_PER_GPU * gpus}", f"train.steps={WARM_UP + STEPS + 1}"
            source, out = corpus("librispeech/train"), folder / recipe
            summary = run_legato("train", recipe, "--train", source, "--out", out, *settings).result
            ranks = [
                [event for event in read_events(path) if event["kind"] == "step"][WARM_UP:-1]
                for path in sorted((out / "trace").glob("rank-*"))
            ]
            spans = [span for step in ranks[0] for span in step["spans"]]
            seconds = sum(span[-1] for span in spans)
            audio = sum(step["audio"] for steps in ranks for step in steps)
            waiting = sum(span[-1] for span in spans if span[0] == Cause.DATA) / seconds
            rows.append([recipe, summary["precision"], f"{audio / seconds:,.0f}", f"{waiting:.2%}"])
    print_table(["Recipe", "Precision", "Audio seconds per second", "Waiting"], rows)


if __name__ == "__main__":
    main()
