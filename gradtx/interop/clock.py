"""One step count, from the several counters that another library keeps or the none that it does."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np


def checked_count(count: int | None, caller: str) -> int | None:
    """The `count` argument of an importer."""
    if count is None:
        return None
    if np.ndim(count) or np.asarray(count).dtype.kind not in "iu" or count < 0:
        raise ValueError(f"{caller}: count must be a whole number, at least 0, got {count!r}.")
    return int(count)


@dataclasses.dataclass
class Clock:
    """What is known about the count that some links share."""

    readings: dict[str, int] = dataclasses.field(default_factory=dict)
    """Counters that equal it, by their places."""
    phases: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    """Counters that wrap around, each with its period."""
    inferred: int | None = None
    """What follows from the counts further in or out. A reading overrules it."""
    at_least: int = 0
    needed_by: str | None = None
    """A link whose maths depends on the exact count."""
    waiting: list[Callable[[int], None]] = dataclasses.field(default_factory=list)
    """What to do with the count, once every link has had its say."""

    @property
    def known(self) -> int | None:
        return next(iter(self.readings.values()), self.inferred)

    def settle(self) -> int:
        """The count. If it is unknown and nothing depends on it, the least one that fits."""
        count = self._solve()
        while self.waiting:
            self.waiting.pop()(count)
        return count

    def _solve(self) -> int:
        if len(set(self.readings.values())) > 1:
            raise self._disagreement()
        if self.known is not None:
            choices = range(self.known, self.known + 1)
        elif self.needed_by is None:
            cycle = math.lcm(*(period for _, period in self.phases.values()))
            choices = range(self.at_least, self.at_least + cycle)
        else:
            raise ValueError(
                f"from_optax: {self.needed_by} depends on the number of updates made so far, but "
                "the optax state does not count them. Pass count=."
            )
        for count in choices:
            if all(count % period == phase for phase, period in self.phases.values()):
                return count
        raise self._disagreement()

    def _disagreement(self) -> ValueError:
        counters = [f"{place} says {n}" for place, n in self.readings.items()]
        counters += [f"{place} says {n} modulo {k}" for place, (n, k) in self.phases.items()]
        counters = counters if self.readings else [*counters, f"the rest implies {self.inferred}"]
        return ValueError(
            "from_optax: gradtx keeps one count for these counters, but they disagree: "
            f"{', '.join(counters)}."
        )
