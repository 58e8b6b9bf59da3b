"""Turns an unforeseen error of a run into one message, and keeps its traceback in the run's folder."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from legato.errors import LegatoError, RankFailed, first_line

FILE = "error.txt"


@contextmanager
def traceback_kept_in(run: Path) -> Iterator[None]:
    """Where there is no run folder to keep it in, the traceback is shown."""
    try:
        yield
    except LegatoError:
        raise
    except Exception as error:
        if isinstance(error, RankFailed):
            headline, _, details = str(error).partition("\n")
        else:
            headline = f"The run failed with {first_line(error)}"
            details = "".join(traceback.format_exception(error))
        if _kept(run, details):
            raise RankFailed(f"{headline.rstrip('.')}. The traceback is in {run / FILE}") from None
        raise


def _kept(run: Path, details: str) -> bool:
    from legato.files import write_text  # not for --help

    with suppress(LegatoError, ValueError):
        if (run / "run.json").is_file():
            write_text(run / FILE, details)
            return True
    return False
