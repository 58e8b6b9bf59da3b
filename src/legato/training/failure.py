"""Holds the error that will end a run, so that its rank stays in step with the others until the save."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from legato.distributed.world import World
from legato.errors import LegatoError, RankFailed, first_line


class Halt(Exception):
    """All ranks leave the loop at this same point. Training is whole up to the history's step."""


class Failure:
    """This rank's first error. Outside a run there is nothing to save, and with `defers` off it is raised."""

    def __init__(self, defers: bool = True) -> None:
        self.error: BaseException | None = None
        self.step = 0  # the one under way, counted from 1; it stays at that of the error
        self._defers = defers

    def __bool__(self) -> bool:
        return self.error is not None

    def at(self, step: int) -> None:
        if self.error is None:
            self.step = step

    def record(self, error: BaseException | None) -> None:
        if self.error is None:
            self.error = error

    @contextmanager
    def deferred(self) -> Iterator[None]:
        try:
            yield
        except Halt:
            raise
        except (Exception, SystemExit) as error:
            if not self._defers:
                raise
            self.record(error)

    def of_any_rank(self, world: World) -> BaseException | None:
        """The error of the lowest rank that has one, as every rank should raise it. All must call this."""
        if world.ranks == 1:
            return self.error
        return next(filter(None, world.gather(self._portable(world.rank))), None)

    def _portable(self, rank: int) -> Exception | None:
        """The error as text, since its own class may not survive pickling."""
        if self.error is None:
            return None
        if isinstance(self.error, LegatoError):
            return LegatoError(str(self.error))
        whole = "".join(traceback.format_exception(self.error))
        return RankFailed(f"Rank {rank}, at step {self.step}, failed with {first_line(self.error)}\n{whole}")
