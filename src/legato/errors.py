"""Errors that are shown without a traceback of their own."""

from collections.abc import Iterable
from difflib import get_close_matches


class LegatoError(Exception):
    """A problem with the input or the machine. The message names the cause and the remedy."""


class RankFailed(RuntimeError):
    """A bug on one of several ranks. The message ends with that rank's traceback."""


def first_line(error: BaseException) -> str:
    """An error's class and the first line of its message. PyTorch's other lines are for its developers."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them if none is near."""
    choices = sorted(known)
    nearest = get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"The choices are: {', '.join(choices)}."
