"""Whether local mode learns as well as exact mode, on AN4."""

import argparse

from benchmarks.commands import run_legato
from benchmarks.common import announce, corpus, print_table, scratch

CASES = ("exact", 2), ("local", 2), ("local", 8)  # exact mode gives the same updates on any number of ranks


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    announce(f"conformer-ctc-tiny on AN4, {options.steps:,} steps", "torch")
    train, valid, test = (corpus(f"an4/{name}.jsonl") for name in ("train", "valid", "test"))
    with scratch() as folder:
        for mode, ranks in CASES:
            rows = []
            for seed in range(options.seeds):
                out = folder / f"{mode}-{ranks}-{seed}"
                keys = f"sync.mode={mode}", f"seed={seed}", f"train.steps={options.steps}"
                words = "--train", train, "--valid", valid, "--out", out, "--ranks", ranks
                loss = run_legato("train", "conformer-ctc-tiny", *words, *keys).result["valid"]["loss"]
                wer = run_legato("evaluate", out, test).result["wer"]
                rows.append([mode, str(ranks), str(seed), f"{loss:.3f}", f"{wer:.1%}"])
            print_table(["Mode", "Ranks", "Seed", "Validation loss", "Test WER"], rows)


if __name__ == "__main__":
    main()
