"""`legato evaluate`"""

from pathlib import Path
from typing import Annotated

import typer

from legato.cli import reading
from legato.cli.output import MODEL_HELP, SOURCE_HELP, AsJson, print_json


def evaluate(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)],
    format: reading.Format = None,
    audio_root: reading.AudioRoot = None,
    columns: reading.Columns = None,
    encoding: reading.Encoding = None,
    allow_commands: reading.AllowCommands = False,
    as_json: AsJson = False,
) -> None:
    """Score a model on a corpus."""
    from legato.api.model import load
    from legato.progress import amount, plural
    from legato.training.scoring import describe

    corpus = reading.corpus_maker(format, audio_root, columns, encoding, allow_commands)
    result = load(model).evaluate(corpus(source))
    if as_json:
        print_json(result)
    else:
        clips, seconds = result.pop("clips"), result.pop("seconds")
        print(f"{describe(result)} on {plural(clips, 'clip')} ({amount(seconds)})")
