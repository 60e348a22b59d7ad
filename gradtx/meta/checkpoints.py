"""Which carries of a recording are kept, where, and how the others are found again."""

import collections
import itertools
import math
import numbers
from collections.abc import Iterator
from typing import Any

from gradtx.meta.directory import Directory
from gradtx.meta.host_loop import HostLoop, to_host
from gradtx.meta.plan import reverse_order
from gradtx.meta.step import Arrays

_MEMORY, _DISK = 2e9, 20e9
# The last carry, and a query's adjoint while it replaces the one before.
_OTHERS_ON_DISK = 3


class Checkpoints:
    """The carries at the steps in `kept` last. Between two of them, a query follows the plan."""

    def __init__(
        self, loop: HostLoop, steps: int, path: Any, memory_budget: Any, disk_budget: Any
    ) -> None:
        self._loop, self._held = loop, {0: loop.start}
        size, few = max(1, sum(x.nbytes for x in loop.start)), math.ceil(math.log2(steps + 1)) + 2
        slots = _slots("memory_budget", memory_budget, size, max(few, _MEMORY // size), least=2)
        self._holds_all = slots >= steps
        if path is None:
            if disk_budget is not None:
                raise ValueError("record: disk_budget needs a directory.")
            parts = 1 if self._holds_all else slots // 2
            self._scratch = slots - parts + 1
        else:
            # Orbax needs room besides the arrays.
            on_disk, extra = 1.05 * size + 20e3, 2 * sum(x.nbytes for x in loop.hyper) + 30 * steps
            default = max(few + _OTHERS_ON_DISK, _DISK // on_disk)
            room = _slots("disk_budget", disk_budget, on_disk, default, _OTHERS_ON_DISK, extra)
            # Writing is slow, so only enough for one replay of each step, and to lose little.
            self._scratch = slots - 1
            parts = min(steps, room - _OTHERS_ON_DISK + 1, max(few, math.ceil(steps / slots)))
        self.kept = sorted({n * steps // max(1, parts) for n in range(max(1, parts) + 1)})
        self.directory = None
        if path is not None:
            self.directory = Directory(path, loop.identity() | {"steps": steps}, self.kept)
            self.kept, loop.checksums = self.directory.kept, self.directory.checksums

    def record(self, bar: Any) -> Arrays:
        """The last carry, from the last checkpoint that is whole."""
        loop = self._loop
        for t in range(len(loop.checksums.batches)):
            loop.load(t)
        done, carry = self._latest(self.kept[-1])
        bar.update(done)
        for start, stop in itertools.pairwise(t for t in self.kept if t >= done):
            for t, after in enumerate(loop.advance(carry, start, stop), start + 1):
                is_wanted = self._holds_all or (t == stop and not self.directory)
                if is_wanted and t < self.kept[-1]:
                    self._held[t] = to_host(after)
                bar.update()
            carry = after
            self._save(stop, carry)
        return carry

    def _save(self, t: int, carry: Arrays) -> None:
        if self.directory:
            self.directory.save_checksums(self._loop.checksums)
            self.directory.save(f"carry-{t}", self._held.get(t) or to_host(carry))

    def _latest(self, last: int) -> tuple[int, Arrays]:
        """The latest kept carry up to a step, on the device."""
        for t in reversed([t for t in self.kept if t <= last]):
            if t in self._held:
                return t, self._loop.to_device(self._held[t])
            found = self.directory and self.directory.load(f"carry-{t}", self._loop.start)
            if found and self._loop.is_carry_at(t, carry := self._loop.to_device(found)):
                return t, carry
        raise AssertionError("The start is always held.")

    def _replayed(self, carry: Arrays, start: int, stop: int) -> Arrays:
        return collections.deque(
            itertools.chain([carry], self._loop.advance(carry, start, stop)), 1
        )[0]

    def _kept_on_host(self, t: int) -> Arrays:
        if t in self._held:
            return self._held[t]
        done, carry = self._latest(t)
        if done < t:
            self._save(t, carry := self._replayed(carry, done, t))
        return to_host(carry)

    def backwards(self, start: int, stop: int) -> Iterator[tuple[int, Arrays]]:
        """Each step between two kept ones and its carry, wherever that lies, from the last one."""
        if all(t in self._held for t in range(start, stop)):
            yield from ((t, self._held[t]) for t in reversed(range(start, stop)))
            return
        stack = {0: self._kept_on_host(start)}
        # A carry that is reversed as soon as it is reached needs no slot.
        for step, slot, moves in reverse_order(stop - start, self._scratch + 1):
            carry = self._loop.to_device(stack[moves[0][0]]) if moves else stack.pop(slot)
            for source, first, last in moves:
                carry = self._replayed(carry, start + first, start + last)
                if last < step:
                    stack[source + 1] = to_host(carry)
            yield start + step, carry
            del carry


def _slots(name: str, budget: Any, size: float, default: float, least: int, extra: int = 0) -> int:
    if budget is None:
        return int(default)
    if not isinstance(budget, numbers.Real):
        raise TypeError(f"record: {name} must be a number of bytes, got {budget!r}.")
    if not float(budget) >= (needed := least * size + extra):
        raise ValueError(
            f"record: {name} is {budget:,.0f} bytes, and must be at least {needed:,.0f}."
        )
    return int(min(2**40, (float(budget) - extra) / size))
