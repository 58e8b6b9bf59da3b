"""`legato inspect`"""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from legato.cli.output import SOURCE_HELP, AsJson, print_json, print_rows

SYMBOLS_SHOWN = 200
EXAMPLES = 3


def inspect(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)],
    recipe: Annotated[
        str | None, typer.Option(metavar="R", help="Also find the clips it cannot learn from.")
    ] = None,
    rows: Annotated[bool, typer.Option("--rows", help="Print a JSON line for each clip.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a corpus's lengths, alphabet, speakers and problems."""
    from legato.store.overview import overview
    from legato.store.packing import open_source

    if recipe is None:
        store = open_source(source)
    else:
        from legato.api.inspection import model_of, unusable_clips
        from legato.recipes.loading import load_recipe

        loaded = load_recipe(recipe)
        store = open_source(source, model_of(loaded).features.sample_rate)
    if rows:
        for clip in store:
            print_json({"id": clip.id, "seconds": clip.seconds, "text": clip.text, "speaker": clip.speaker})
        return
    result = overview(store)
    if recipe is not None:
        result["problems"] = store.rejected() + unusable_clips(store, loaded)
    if as_json:
        print_json(result)
    else:
        _print(result)


def _print(result: dict[str, Any]) -> None:
    from legato.progress import amount

    alphabet = "".join(result["alphabet"])
    more = "..." if len(alphabet) > SYMBOLS_SHOWN else ""
    print_rows(
        {
            "Format": result["format"],
            "Clips": f"{result['clips']:,} ({amount(result['seconds'])} at {result['sample_rate']} Hz)",
            "Lengths": ", ".join(f"{name} {seconds:.2f} s" for name, seconds in result["lengths"].items()),
            "Speakers": f"{result['speakers']:,}" if result["speakers"] else "not named",
            "Alphabet": f"{len(alphabet):,} symbols: {alphabet[:SYMBOLS_SHOWN]!r}{more}",
            "Problems": f"{len(result['problems']):,}" if result["problems"] else "none",
        }
    )
    by_reason = defaultdict(list)
    for problem in result["problems"]:
        by_reason[problem["reason"]].append(problem)
    for reason, problems in by_reason.items():
        print(f"  {reason} ({len(problems):,})")
        for problem in problems[:EXAMPLES]:
            print(f"    {problem['file']}, line {problem['line']}: {problem['detail']}".rstrip(": "))
        if len(problems) > EXAMPLES:
            print("    ... (--json lists all)")
