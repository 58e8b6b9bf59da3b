"""`legato transcribe`"""

from pathlib import Path
from typing import Annotated

import typer

from legato.cli.output import MODEL_HELP, print_json
from legato.errors import LegatoError


def transcribe(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    audio: Annotated[list[Path], typer.Argument(metavar="AUDIO...", help="Files of any format and length.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON line with `audio` and `text` for each.")
    ] = False,
) -> None:
    """Print one line of text for each audio file."""
    from legato.api.model import load

    if missing := next((path for path in audio if not path.is_file()), None):
        raise LegatoError(
            f"{missing} {'is not a file' if missing.exists() else 'does not exist'}. Check the path."
        )
    loaded = load(model)
    for path in audio:
        text = loaded.transcribe(path)
        if as_json:
            print_json({"audio": str(path), "text": text})
        else:
            print(text, flush=True)
