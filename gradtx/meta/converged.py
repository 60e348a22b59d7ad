"""Training until convergence, with derivatives that do not depend on the way there."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.core.effects import Answer, effect_on
from gradtx.meta.gauss_newton import gauss_newton as gauss_newton_loss
from gradtx.meta.inputs import check_options
from gradtx.meta.minimum import minimum, with_status
from gradtx.meta.problem import Problem
from gradtx.meta.resting import mean_step, only_descends, rest_equation
from gradtx.meta.roots import OPTIONS, as_reals, differentiable_root, from_reals
from gradtx.meta.step import Arrays, Run
from gradtx.meta.sweep import untracked_scan
from gradtx.numerics import widen
from gradtx.pytrees import PyTree, zeros_like


def implicit(
    loss_fn: Callable[..., Any],
    tx: Any,
    params: PyTree,
    batches: PyTree = None,
    *,
    steps: int | None = None,
    state: Any = None,
    key: Array | None = None,
    has_aux: bool = False,
    gauss_newton: Callable[..., PyTree] | None = None,
    **options: Any,
) -> Any:
    """Trains like `unroll`, and differentiates the point where `tx` rests on the mean loss.

    That is a minimum, unless `tx` has weight decay, a constraint or a proximal step. Derivatives
    reach those, the data, and whatever `loss_fn` closes over, but not the start. Each Hessian
    product reads all batches, and `at_minimum` and `at_fixed_point` can use fewer.

    Args:
        gauss_newton: A model, `(params, batch[, key]) -> outputs`. `loss_fn` then gets the outputs
            in the place of the params, and the Gauss–Newton matrix stands in for the Hessian.
        **options: Those of `at_minimum`.

    Returns:
        An `Unrolled`, in which only `params` has derivatives, or the pair of it and a `Status`.

    Examples:
        >>> def fitted(penalty):  # 1/(1 + penalty)
        ...     def loss(p, _):
        ...         return (p - 1) ** 2 + penalty * p**2
        ...
        ...     return gradtx.meta.implicit(loss, gradtx.sgd(0.2), 0.0, steps=50).params
        >>> round(float(jax.grad(fitted)(1.0)), 4)
        -0.25

    References:
        Lorraine et al., 2020, https://arxiv.org/abs/1911.02590
    """
    check_options("implicit", options, OPTIONS)

    def whole_loss(params: PyTree, *args: Any) -> Any:
        return loss_fn(gauss_newton(params, *args) if gauss_newton else params, *args)

    problem = Problem("implicit", whole_loss, tx, params, batches, steps, state, key, has_aux)
    end, reports = untracked_scan(Run(problem.step, problem.start, problem.data), problem.steps)
    loss = problem.step.function
    if gauss_newton:
        linearized = gauss_newton_loss(gauss_newton, loss_fn)
        loss = dataclasses.replace(problem, loss_fn=linearized, state=state).step.function

    # A leaf whose step is always zero is a constant, and not a part of the solution.
    free = [effect_on(problem.plan, i).moves is not Answer.NO for i in problem.moving]

    def free_part(arrays: Arrays) -> Arrays:
        return list(itertools.compress(problem.in_own_types(arrays), free))

    def filled(part: Arrays, others: Arrays = problem.start.params) -> Arrays:
        new = iter(part)
        return [widen(next(new)) if flag else x for flag, x in zip(free, others, strict=True)]

    def mean_loss(part: Arrays) -> Array:
        def at(step: tuple[Array, Arrays]) -> Array:
            return loss(end._replace(params=filled(part), index=step[0]), step[1])[0]

        if not problem.data and key is None:
            return at((end.index, []))
        indices = problem.start.index + jnp.arange(problem.steps, dtype=end.index.dtype)
        return lax.map(jax.checkpoint(at), (indices, problem.data)).mean()

    def response(x: Arrays, grads: Arrays) -> Arrays:
        uphill = filled(from_reals(grads, point), zeros_like(end.params))
        moves = mean_step(problem, filled(from_reals(x, point)), uphill)
        return as_reals(list(itertools.compress(moves, free)))

    point, start = free_part(end.params), free_part(lax.stop_gradient(problem.start.params))
    if only_descends(problem) or not point:
        solution, status = minimum(mean_loss, point, start, options)
    else:
        gradient = jax.grad(lambda reals: mean_loss(from_reals(reals, point)))
        precisions = [float(jnp.finfo(p.dtype).eps) for p in point]
        equation, is_gradient = rest_equation(
            problem, response, gradient, as_reals(point), precisions
        )
        solution, status = differentiable_root(equation, point, start, is_gradient, **options)
    return with_status(
        problem.result(end._replace(params=filled(solution)), reports), status, options
    )
