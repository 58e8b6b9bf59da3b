"""Reads flags from a command line, a shell script or a file with one to a line. Nothing is run."""

import re
import shlex
from pathlib import Path
from typing import Any

from legato.errors import LegatoError
from legato.recipes.converting.variables import Variables, resolved, variables_of

END = re.compile(r"[|&;<]|\d?>")  # of a command: a pipe, a redirection, or the next command
PASSED_ON = "$@", "$*", "${@}"
SUBSTITUTION = re.compile(r"\$\((?:[^()]|\([^()]*\))*\)|\$\{[^{}]*\}|`[^`]*`")
# A substitution is one word, whatever it holds. Private characters stand in while the line is split.
HIDDEN = str.maketrans(" \t#", "\ue000\ue001\ue002")
SHOWN = {hidden: shown for shown, hidden in HIDDEN.items()}


def read_flags(path: Path, text: str) -> dict[str, Any]:
    """A bare name is true. In a script, the command with the most flags counts."""
    lines = [line.strip() for line in re.sub(r"\\[ \t]*\r?\n", " ", text).splitlines()]
    commands = [line for line in lines if " --" in line and not line.startswith(("-", "#"))]
    longest = max(commands, key=lambda line: line.count(" --"), default="")
    words = _split(path, longest)
    for line in lines:
        if line.startswith("--"):  # a flags file quotes nothing
            words += [line] if re.fullmatch(r"--\w+=((?! --| #).)*", line) else _split(path, line)
    variables = variables_of(lines)
    return _named([_filled(word, variables) for word in words])


def _filled(word: str, variables: Variables) -> str:
    name, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    return name + equals + resolved(value, variables)


def _split(path: Path, line: str) -> list[str]:
    protected = SUBSTITUTION.sub(lambda found: found[0].translate(HIDDEN), line)
    try:
        words = [word.translate(SHOWN) for word in shlex.split(protected, comments=True)]
    except ValueError as error:
        raise LegatoError(f"{path} has a quote that is never closed: {line[:80]}") from error
    words = [word for word in words if word not in PASSED_ON]
    start = next((n for n, word in enumerate(words) if word.startswith("--")), len(words))
    end = next((n for n, word in enumerate(words) if n > start and END.match(word)), len(words))
    return [re.sub(r"^-(?=[a-z]\w)", "--", word) for word in words[start:end]]  # one dash does as well


def _named(words: list[str]) -> dict[str, Any]:
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            current = values.setdefault(name, []) if name == "augment" else []
            values[name] = current
            current += [value.strip("\"'") if value[:1] in "\"'" else value] if equals else []
        else:
            current.append(word)
    return {name: given[0] if len(given) == 1 else given or True for name, given in values.items()}
