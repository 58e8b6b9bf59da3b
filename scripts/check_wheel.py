"""Builds the wheel, installs it in a new environment, and runs the demo outside the checkout."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]


def build(folder: Path) -> Path:
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder)
    subprocess.run([sys.executable, *PIP, "wheel", "--no-deps", "--wheel-dir", folder, folder], check=True)
    return next(folder.glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--git", action="store_true", help="install the last commit by its git address instead"
    )
    from_git = parser.parse_args().git
    with tempfile.TemporaryDirectory(prefix="legato-wheel-") as name:
        folder = Path(name)
        source = f"git+{ROOT.as_uri()}" if from_git else build(folder / "build")
        venv.create(folder / "env", with_pip=True)
        pinned = "--no-compile", "--constraint", ROOT / "requirements" / "run.txt"
        subprocess.run([folder / "env/bin/python", *PIP, "install", *pinned, source], check=True)
        environment = os.environ | {"LEGATO_CACHE": str(folder / "cache"), "PYTHONPATH": ""}
        demo = [folder / "env/bin/legato", "demo", "--json"]
        done = subprocess.run(demo, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
        if (wer := json.loads(done.stdout)["wer"]) > 0.1 or not (folder / "runs/demo/report.html").is_file():
            sys.exit(f"The installed demo has a WER of {wer:.1%}, or wrote no report.")
    print(f"The installed demo has a WER of {wer:.1%}.")


if __name__ == "__main__":
    main()
