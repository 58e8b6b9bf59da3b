"""The options of every command that reads a corpus."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from legato.corpus.source import Corpus
from legato.errors import LegatoError

Format = Annotated[str | None, typer.Option("--format", metavar="NAME", help="Do not detect the format.")]
AudioRoot = Annotated[
    Path | None, typer.Option("--audio-root", metavar="DIR", help="Where the audio lies, if it has moved.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="ROLE=NAME", help="The column of the audio, text, speaker, id, start or end."
    ),
]
Encoding = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="Of text that is not UTF-8, such as cp1251.")
]
AllowCommands = Annotated[
    bool, typer.Option("--allow-commands", help="Run the shell commands that the corpus lists.")
]


MakeCorpus = Callable[[str], Corpus]


def reads_corpora(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options above in place of its `corpus` parameter, which gets their result."""
    options = signature(_corpus_maker).parameters
    own = [parameter for name, parameter in signature(command).parameters.items() if name != "corpus"]
    parameters = [*own, *options.values()]

    @wraps(command)
    def run(**given: Any) -> None:
        corpus = _corpus_maker(**{name: given.pop(name) for name in options})
        command(**given, corpus=corpus)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _corpus_maker(
    format: Format = None,
    audio_root: AudioRoot = None,
    columns: Columns = None,
    encoding: Encoding = None,
    allow_commands: AllowCommands = False,
) -> MakeCorpus:
    named = {}
    for word in columns or []:
        role, _, name = word.partition("=")
        if not (role and name):
            raise LegatoError(f"Expected --column ROLE=NAME, such as text=sentence, and got {word!r}.")
        named[role] = name
    return partial(
        Corpus,
        format=format,
        audio_root=audio_root,
        columns=named,
        encoding=encoding,
        allow_commands=allow_commands,
    )
