"""How much memory a reverse pass needs, and so how many checkpoints it keeps."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from gradtx.meta.partial import floats, only
from gradtx.meta.plan import most_steps
from gradtx.meta.programs import equations
from gradtx.meta.step import Run
from gradtx.meta.traced import Traced
from gradtx.pytrees import PyTree

_FEWEST_SLOTS = 8
_MOST_REPEATS = 3
_ACTIVATION_MULTIPLE = 4
_BYTES_A_STEP = 32  # for the plan itself and the losses


class Footprint(NamedTuple):
    """Sizes in bytes, on one device."""

    checkpoint: int
    activations: int
    """What the reverse of one step keeps."""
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
            f"A memory_budget of {budget:,.0f} bytes cannot be met. Reverse mode needs "
            f"about {least:,}: {footprint.working:,} for one step, and {footprint.checkpoint:,} "
            "for each checkpoint. Raise the budget, or use smaller batches or forward mode."
        )
    return int(min(steps, (budget - footprint.working) / footprint.checkpoint))


def estimate_footprint(run: Run, wanted: Run | None) -> Footprint:
    """For a derivative with respect to the part `wanted`, or with `None` to the start alone."""
    wanted = wanted or Run(None, floats(run.start), [None] * len(run.batches))

    def backward_pass(run: Run) -> Any:
        return run.step.backward_pass(run.start, [x[0] for x in run.batches], wanted)

    step = run.step
    checkpoint = max(1, _size_in_bytes((run.start, step.blank_evaluation(run.start))))
    one_pass = _new_result_bytes(backward_pass, run)
    working = 3 * checkpoint + (step.passes_kept + 1) * one_pass + _passing_bytes(step.function)
    working += 3 * _size_in_bytes(only(step, wanted.step))
    return Footprint(checkpoint, step.passes_kept * one_pass, working)


def _passing_bytes(function: Traced) -> int:
    """An estimate of what a function holds at once, besides what a backward pass would keep."""
    inside = list(equations(function.jaxpr))
    largest = max((_size_in_bytes([v.aval for v in e.outvars]) for e in inside), default=0)
    # Only the equations of `jax.checkpoint` have this parameter.
    blocks = [_computed_bytes(e.params["jaxpr"]) for e in inside if "prevent_cse" in e.params]
    return 3 * largest + 2 * max(blocks, default=0)


def _size_in_bytes(tree: PyTree) -> int:
    # On a CPU, XLA may keep a float32 copy of a 16-bit array.
    sizes = ((_share(x), x.dtype.itemsize) for x in jax.tree.leaves(tree))
    return sum(elements * (6 if size == 2 else size) for elements, size in sizes)


def _share(x: Any) -> int:
    """The elements on one device. A traced array shows only its Explicit axes."""
    x = jax.typeof(x) if isinstance(x, jax.core.Tracer) else x
    shape, sharding = getattr(x, "shape", ()), getattr(x, "sharding", None)
    is_split = any(getattr(sharding, "spec", ()))
    return math.prod(sharding.shard_shape(shape) if sharding and is_split else shape)


def _new_result_bytes(function: Callable[..., PyTree], *args: PyTree) -> int:
    """The size of the results, less those that are arguments or repeats."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    results = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
    return _size_in_bytes([var.aval for var in results - {*jaxpr.invars, *jaxpr.constvars}])


def _computed_bytes(jaxpr: Any) -> int:
    return _size_in_bytes([var.aval for e in equations(jaxpr) for var in e.outvars])
