"""Training as one differentiable call."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from gradtx.meta.problem import Problem, Unrolled
from gradtx.meta.step import Run
from gradtx.meta.sweep import differentiable_scan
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
    grad_fn: Callable[..., PyTree] | None = None,
    truncate: int | None = None,
    first_order: bool = False,
    memory_budget: float | None = None,
    adjoint_decay: float = 1.0,
    adjoint_clip: float | None = None,
    report_adjoint: Callable[[np.ndarray], Any] | None = None,
) -> Unrolled:
    """Trains the params, in a way that can be differentiated at any order and any length.

    Derivatives reach the params, `tx`, `state`, the data and whatever `loss_fn` closes over. The
    reverse pass keeps a few checkpoints, and replays the steps between them.

    Args:
        grad_fn: A function of `loss_fn`'s arguments that returns the gradient to use, such as a
            semi-gradient, or one gradient for each example.
        first_order: Count the inner gradients as constants, as first-order MAML does.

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
    arguments = batches, steps, state, key, has_aux, model_state, grad_fn
    problem = Problem("unroll", loss_fn, tx, params, *arguments)
    run = Run(problem.step._with(first_order=first_order), problem.start, problem.data)
    options = truncate, memory_budget, adjoint_decay, adjoint_clip, report_adjoint
    return problem.result(*differentiable_scan("unroll", run, problem.steps, *options))
