"""`legato transcribe`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from legato.cli.output import Language, ModelPath, print_json
from legato.cli.searching import searches
from legato.decoding.search import GREEDY, Search
from legato.errors import LegatoError

if TYPE_CHECKING:
    from legato.api.model import Model

STANDARD_INPUT = Path("-")


@searches
def transcribe(
    model: ModelPath,
    audio: Annotated[
        list[Path],
        typer.Argument(
            metavar="AUDIO...", help="Files of any format and length, or - to follow standard input."
        ),
    ],
    words: Annotated[bool, typer.Option("--words", help="Give each word's start and end.")] = False,
    srt: Annotated[bool, typer.Option("--srt", help="Print subtitles for one file.")] = False,
    sample_rate: Annotated[
        int | None, typer.Option(metavar="HZ", min=1000, help="Of raw 16-bit samples on standard input.")
    ] = None,
    language: Language = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON line with `audio` and `text` for each.")
    ] = False,
    *,
    search: Search,
) -> None:
    """Print one line of text for each audio file."""
    from legato.api.model import load_recogniser
    from legato.decoding.words import subtitles

    if STANDARD_INPUT in audio:
        if len(audio) > 1 or words or srt or search != GREEDY:
            raise LegatoError(
                "Standard input is decoded greedily, alone and without times. Give a file instead."
            )
        return _follow(load_recogniser(model), sample_rate, as_json)
    if missing := next((path for path in audio if not path.is_file()), None):
        raise LegatoError(
            f"{missing} {'is not a file' if missing.exists() else 'does not exist'}. Check the path."
        )
    if sample_rate is not None:
        raise LegatoError("--sample-rate is for standard input. A file says its own.")
    if srt and (len(audio) > 1 or words or as_json):
        raise LegatoError("--srt takes one file, and neither --words nor --json.")
    loaded = load_recogniser(model, language=language)
    for path in audio:
        if srt:
            print(subtitles(loaded.words(path, search=search)), end="")
        else:
            _print_file(loaded, path, search, words, as_json)
    return None


def _print_file(model: "Model", path: Path, search: Search, timed: bool, as_json: bool) -> None:
    from legato.decoding.words import spoken

    words = model.words(path, search=search) if timed else []
    text = spoken(words) if timed else model.transcribe(path, search=search)
    if as_json:
        times = {"words": [word._asdict() for word in words]} if timed else {}
        print_json({"audio": str(path), "text": text, **times})
    elif timed:
        print(*(f"{word.start:.2f}\t{word.end:.2f}\t{word.text}\n" for word in words), sep="", flush=True)
    else:
        print(text, flush=True)


def _follow(model: "Model", sample_rate: int | None, as_json: bool) -> None:
    """With JSON, each line has the `text` that a chunk adds."""
    from legato.corpus.live import read_live

    def show(text: str) -> None:
        if text and as_json:
            print_json({"audio": "-", "text": text})
        print("" if as_json else text, end="", flush=True)

    model.stream()  # a model that cannot must say so before any audio comes
    rate, blocks = read_live(sys.stdin.buffer, sample_rate, model.sample_rate)
    stream = model.stream(rate)
    try:
        for block in blocks:
            show(stream.feed(block))
    except KeyboardInterrupt:  # the usual end of a microphone's input
        pass
    show(stream.finish())
    print(end="" if as_json else "\n")
