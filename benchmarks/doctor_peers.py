"""What `legato doctor` says of other people's trainers."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.common import announce, corpus, print_table, scratch

TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
TRAINERS = {"whisper": 12, "nemo_ctc": 40}  # and their steps


def under_doctor(name: str, folder: Path, steps: int, launcher: list[str]) -> None:
    doctor = [sys.executable, "-m", "legato", "doctor", "--out", folder, "--steps", str(steps), "--"]
    script = [sys.executable, *launcher, "-m", f"benchmarks.trainers.{name}", corpus("an4").parent]
    environment = os.environ | {"TRAINER_TELEMETRY": "0"}
    subprocess.run([*doctor, *script, folder / "run"], env=environment, stdout=sys.stderr, check=True)


def findings(folder: Path) -> str:
    found = json.loads((folder / "report.json").read_text())["findings"]
    return (
        ", ".join(one["kind"] + (f" {one['speedup']}" if one["speedup"] else "") for one in found) or "none"
    )


def watch(name: str, folder: Path) -> list[str]:
    under_doctor(name, folder, TRAINERS[name], [])
    return [name, findings(folder)]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TRAINERS)}; by default all")
    parser.add_argument("--keep", type=Path, help="a folder for the reports")
    options = parser.parse_args()
    announce("The doctor on other trainers", "torch", "transformers", "nemo_toolkit")
    with scratch() as folder:
        rows = [watch(name, (options.keep or folder) / name) for name in options.names or TRAINERS]
    print_table(["Trainer", "Findings, with the predicted speed-up"], rows)


if __name__ == "__main__":
    main()
