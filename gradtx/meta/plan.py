"""Which steps to keep and which to replay: binomial checkpointing (Griewank, 1992).

Checkpoints lie on a stack. To reverse a step that is not on top, the run is replayed from the top
in moves, each of which pushes a checkpoint. No order of moves replays fewer steps.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Plan(NamedTuple):
    first_pass: np.ndarray
    """The slot to which the first pass writes each step. A slot's last write is the one to keep."""
    moves: np.ndarray
    """Rows of the slot to start from, its step, and the step to reach."""
    reversals: np.ndarray
    """For each step, the range of the moves that come before its reverse, and then its slot."""


def reverse_order(steps: int, slots: int) -> Iterator[tuple[int, int, list[tuple[int, int, int]]]]:
    """From the last step to the first: the step, its slot, and the moves that reach it."""
    stack = [0]
    for step in reversed(range(steps)):
        moves = []
        while (top := stack[-1]) < step:
            stack.append(top + _stride(step + 1 - top, slots - len(stack)))
            moves.append((len(stack) - 2, top, stack[-1]))
        stack.pop()
        yield step, len(stack), moves


def make_plan(steps: int, slots: int) -> Plan:
    (_, top, first_moves), *rest = reverse_order(steps, slots)
    first_pass = np.searchsorted([0, *(stop for *_, stop in first_moves)], np.arange(steps))
    moves: list[tuple[int, int, int]] = []
    reversals = [(0, 0, top)]
    for _, slot, its_moves in rest:
        reversals.append((len(moves), len(moves) + len(its_moves), slot))
        moves += its_moves
    return Plan(*(np.asarray(x, np.int32) for x in (first_pass, moves, reversals[::-1])))


def most_steps(free: int, repeats: int) -> int:
    """The most steps that can be reversed with `free` empty slots, running none more often."""
    return math.comb(free + repeats, repeats)


def _stride(steps: int, free: int) -> int:
    """How far to go before the next checkpoint, with `steps` steps to reverse."""
    if free == 1:
        return steps - 1
    repeats = next(r for r in itertools.count(1) if most_steps(free, r) >= steps)
    return min(most_steps(free, repeats - 1), steps - most_steps(free - 1, repeats - 1))
