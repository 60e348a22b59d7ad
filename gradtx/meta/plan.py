"""Which steps to keep and which to replay: binomial checkpointing (Griewank, 1992).

Checkpoints lie on a stack. To reverse a step that is not on top, the run is replayed from the top
in moves, each of which pushes a checkpoint. No order of moves replays fewer steps.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

_FEWEST_SLOTS = 8
_MOST_REPEATS = 3
_ACTIVATION_MULTIPLE = 12
_BYTES_A_STEP = 32  # for the plan itself and the losses


class Footprint(NamedTuple):
    """Sizes in bytes."""

    checkpoint: int
    activations: int
    """What one backward pass of the loss keeps."""
    working: int
    """An upper estimate of what reversing one step needs, besides the checkpoints."""


class Plan(NamedTuple):
    first_pass: np.ndarray
    """The slot to which the first pass writes each step. A slot's last write is the one to keep."""
    moves: np.ndarray
    """Rows of the slot to start from, its step, and the step to reach."""
    reversals: np.ndarray
    """For each step, the range of the moves that come before its reverse, and then its slot."""


def count_slots(steps: int, footprint: Footprint, budget: float | None) -> int:
    """How many checkpoints to keep."""
    if budget is None:
        return _default_slots(steps, footprint)
    return _slots_within(budget, steps, footprint)


def _default_slots(steps: int, footprint: Footprint) -> int:
    """Enough slots that no step runs more than three times, which takes ∛(6·steps) of them.

    Where checkpoints are small beside the activations, more of them are cheap and save replays.
    """
    needed = next(n for n in itertools.count(2) if _reach(n - 1, _MOST_REPEATS) >= steps)
    cheap = _ACTIVATION_MULTIPLE * footprint.activations // footprint.checkpoint
    return min(steps, max(_FEWEST_SLOTS, needed, cheap))


def _slots_within(budget: float, steps: int, footprint: Footprint) -> int:
    footprint = footprint._replace(working=footprint.working + _BYTES_A_STEP * steps)
    least = footprint.working + min(steps, 2) * footprint.checkpoint
    if not budget >= least:
        raise ValueError(
            f"unroll: a memory_budget of {budget:,.0f} bytes cannot be met. Reverse mode needs "
            f"about {least:,}: {footprint.working:,} for one step, and {footprint.checkpoint:,} "
            "for each checkpoint. Raise the budget, or use smaller batches or forward mode."
        )
    return int(min(steps, (budget - footprint.working) / footprint.checkpoint))


def make_plan(steps: int, slots: int) -> Plan:
    moves: list[tuple[int, int, int]] = []
    stack, reversals = [0], []
    for step in reversed(range(steps)):
        first = len(moves)
        while (top := stack[-1]) < step:
            stack.append(top + _stride(step + 1 - top, slots - len(stack)))
            moves.append((len(stack) - 2, top, stack[-1]))
        if step == steps - 1:
            first_pass, moves = np.searchsorted(stack, np.arange(steps)), []
        reversals.append((first, len(moves), len(stack) - 1))
        stack.pop()
    return Plan(*(np.asarray(x, np.int32) for x in (first_pass, moves, reversals[::-1])))


def _reach(free: int, repeats: int) -> int:
    """The most steps that can be reversed with `free` empty slots, running none more often."""
    return math.comb(free + repeats, repeats)


def _stride(steps: int, free: int) -> int:
    """How far to go before the next checkpoint, with `steps` steps to reverse."""
    if free == 1:
        return steps - 1
    repeats = next(r for r in itertools.count(1) if _reach(free, r) >= steps)
    return min(_reach(free, repeats - 1), steps - _reach(free - 1, repeats - 1))
