"""`legato pack`"""

from pathlib import Path
from typing import Annotated

import typer

from legato.cli.output import AsJson, print_json
from legato.errors import LegatoError


def pack(
    sources: Annotated[
        list[Path], typer.Argument(metavar="SOURCE...", help="NeMo manifests or LibriSpeech folders.")
    ],
    out: Annotated[Path, typer.Option(metavar="STORE", help="The folder to write.")],
    sample_rate: Annotated[int | None, typer.Option(metavar="HZ", help="16000 by default.")] = None,
    recipe: Annotated[
        str | None, typer.Option(metavar="R", help="Take the sample rate from this recipe.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Decode, resample and check every clip, once."""
    from legato.progress import amount, plural
    from legato.store import packing

    if recipe is not None:
        if sample_rate is not None:
            raise LegatoError("Give --sample-rate or --recipe, not both.")
        from legato.api.inspection import model_of
        from legato.recipes.loading import load_recipe

        sample_rate = model_of(load_recipe(recipe)).features.sample_rate
    store = packing.pack(sources, out, packing.DEFAULT_RATE if sample_rate is None else sample_rate)
    seconds, rejected = float(store.seconds.sum()), len(store.rejected())
    if as_json:
        figures = {
            "clips": len(store),
            "seconds": seconds,
            "rejected": rejected,
            "sample_rate": store.sample_rate,
        }
        print_json({"format": store.format, **figures})
    else:
        print(
            f"{out}: {plural(len(store), 'clip')}, {amount(seconds)} at {store.sample_rate} Hz, "
            f"{rejected:,} rejected"
        )
