"""`legato evaluate`"""

from pathlib import Path
from typing import Annotated

import typer

from legato.cli.output import MODEL_HELP, SOURCE_HELP, AsJson, print_json
from legato.cli.reading import MakeCorpus, reads_corpora


@reads_corpora
def evaluate(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)],
    as_json: AsJson = False,
    *,
    corpus: MakeCorpus,
) -> None:
    """Score a model on a corpus."""
    from legato.api.model import load
    from legato.progress import amount, plural
    from legato.training.scoring import describe

    result = load(model).evaluate(corpus(source))
    if as_json:
        print_json(result)
    else:
        clips, seconds = result.pop("clips"), result.pop("seconds")
        print(f"{describe(result)} on {plural(clips, 'clip')} ({amount(seconds)})")
