"""`legato demo` from start to end, with an empty cache."""

from benchmarks.commands import run_legato
from benchmarks.common import announce, print_table, scratch
from legato.progress import clock


def main() -> None:
    announce("Demo: synthetic speech, held-out voices", "torch")
    with scratch() as folder:
        run = run_legato("demo", "--out", folder / "run")
    result = run.result
    row = [f"{result['wer']:.1%}", f"{result['cer']:.1%}", clock(run.seconds), result["summary"]["precision"]]
    print_table(["WER", "CER", "Wall time", "Precision"], [row])


if __name__ == "__main__":
    main()
