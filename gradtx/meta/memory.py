"""How much memory a reverse pass needs, and so how many checkpoints it keeps."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend import core

from gradtx.meta.partial import fill, only
from gradtx.meta.plan import most_steps
from gradtx.meta.step import Arrays, Run, blank_evaluation
from gradtx.meta.traced import Traced, equations
from gradtx.pytrees import PyTree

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


def count_slots(steps: int, footprint: Footprint, budget: float | None) -> int:
    """How many checkpoints to keep."""
    if budget is None:
        return _default_slots(steps, footprint)
    return _slots_within(budget, steps, footprint)


def _default_slots(steps: int, footprint: Footprint) -> int:
    """Enough slots that no step runs more than three times, which takes ∛(6·steps) of them.

    Where checkpoints are small beside the activations, more of them are cheap and save replays.
    """
    needed = next(n for n in itertools.count(2) if most_steps(n - 1, _MOST_REPEATS) >= steps)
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


def estimate_footprint(run: Run, wanted: Run | None) -> Footprint:
    """For a derivative by the part `wanted`, or with `None` by the start alone."""
    extras = (None, None) if wanted is None else (wanted.step, wanted.batches)

    def backward_pass(run: Run) -> Any:
        given = run.step, [x[0] for x in run.batches]

        def loss(params: Arrays, part: PyTree) -> Array:
            step, batch = fill(part, given)
            return step.loss(run.start._replace(params=params), batch)[0]

        return jax.vjp(loss, run.start.params, only(given, extras))[1]

    checkpoint = _size_in_bytes((run.start, blank_evaluation(run.step.loss, run.start)))
    activations = _new_result_bytes(backward_pass, run)
    working = 3 * checkpoint + 4 * activations + _passing_bytes(run.step.loss)
    return Footprint(
        checkpoint, activations, working + 3 * _size_in_bytes(only(run.step, extras[0]))
    )


def _passing_bytes(function: Traced) -> int:
    """An estimate of what a function holds at once, besides what a backward pass would keep."""
    inside = list(equations(function.jaxpr))
    largest = max((_size_in_bytes([v.aval for v in e.outvars]) for e in inside), default=0)
    # Only the equations of `jax.checkpoint` have this parameter.
    blocks = [_computed_bytes(e.params["jaxpr"]) for e in inside if "prevent_cse" in e.params]
    return 3 * largest + 2 * max(blocks, default=0)


def _size_in_bytes(tree: PyTree) -> int:
    # On a CPU, XLA may keep a float32 copy of a 16-bit array.
    sizes = ((getattr(x, "shape", ()), x.dtype.itemsize) for x in jax.tree.leaves(tree))
    return sum(math.prod(shape) * (6 if size == 2 else size) for shape, size in sizes)


def _new_result_bytes(function: Callable[..., PyTree], *args: PyTree) -> int:
    """The size of the results, less those that are arguments or repeats."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    results = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
    return _size_in_bytes([var.aval for var in results - {*jaxpr.invars, *jaxpr.constvars}])


def _computed_bytes(jaxpr: Any) -> int:
    return _size_in_bytes([var.aval for e in equations(jaxpr) for var in e.outvars])
