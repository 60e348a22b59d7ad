"""Training as one differentiable call."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.meta.inputs import as_integer
from gradtx.meta.problem import Problem, Unrolled
from gradtx.meta.step import NOT_REPEATABLE, Run
from gradtx.meta.sweep import checkpointed_scan, untracked_scan
from gradtx.numerics import refuse_derivatives
from gradtx.pytrees import PyTree


def unroll(
    loss_fn: Callable[..., Any],
    tx: Any,
    params: PyTree,
    batches: PyTree = None,
    *,
    steps: int | None = None,
    state: Any = None,
    key: Array | None = None,
    has_aux: bool = False,
    model_state: PyTree = None,
    truncate: int | None = None,
    first_order: bool = False,
    memory_budget: float | None = None,
) -> Unrolled:
    """Trains the params, in a way that can be differentiated at any order and any length.

    Derivatives reach the params, `tx`, `state`, the data and whatever `loss_fn` closes over. The
    reverse pass keeps a few checkpoints, and replays the steps between them.

    Args:
        truncate: Differentiate only this many last steps. Earlier ones, the start and earlier
            losses count as constants.
        first_order: Count the inner gradients as constants, as first-order MAML does.
        memory_budget: The bytes that a reverse pass may take besides its inputs and results, for
            each element of a `vmap`. More memory means fewer steps to replay.

    Returns:
        An `Unrolled`.

    Examples:
        >>> def final(rate):
        ...     result = gradtx.meta.unroll(lambda p, _: p**2 / 2, gradtx.sgd(rate), 1.0, steps=3)
        ...     return result.params  # (1 − rate)³
        >>> float(final(0.5)), float(jax.grad(final)(0.5))
        (0.125, -0.75)

    References:
        Griewank, 1992, https://doi.org/10.1080/10556789208805505
    """
    problem = Problem(
        "unroll", loss_fn, tx, params, batches, steps, state, key, has_aux, model_state
    )
    steps = tracked = problem.steps
    if truncate is not None:
        tracked = min(steps, as_integer(truncate, "unroll: truncate"))
    step = problem.step._with(first_order=first_order)
    if not isinstance(memory_budget, numbers.Real | None):
        raise TypeError(f"unroll: memory_budget must be a number of bytes, got {memory_budget!r}.")

    run = Run(step, problem.start, problem.data)
    if any(call.primitive.name == "io_callback" or not call.invars for call in step.loss.callbacks):
        run = refuse_derivatives(run, NOT_REPEATABLE)
    if tracked == steps:
        return problem.result(*checkpointed_scan(run, steps, memory_budget))
    middle, early = untracked_scan(run, steps - tracked)
    rest = Run(step, middle, [x[steps - tracked :] for x in run.batches])
    end, late = checkpointed_scan(rest, tracked, memory_budget)
    return problem.result(end, jax.tree.map(lambda *parts: jnp.concatenate(parts), early, late))
