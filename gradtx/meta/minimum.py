"""Derivatives of a minimum, from the condition that its gradient is zero."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.core.layout import Layout
from gradtx.meta.inputs import as_loss, is_trainable, strongly_typed
from gradtx.meta.problem import Problem, Unrolled
from gradtx.meta.solvers import Matvec, Solver, conjugate_gradient
from gradtx.meta.step import Arrays
from gradtx.meta.sweep import Run, scan
from gradtx.meta.traced import trace
from gradtx.numerics import safe_divide, widen
from gradtx.rules.decay import add_decayed_weights
from gradtx.tree import PyTree, global_norm, vdot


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
    **options: Any,
) -> Unrolled:
    """Trains like `unroll`, and differentiates the final params as a minimum of the mean loss.

    Memory does not grow with the steps. Derivatives reach the data and whatever `loss_fn` closes
    over. A minimum does not depend on the start or on `tx`, and the other results are constants.
    Each Hessian product reads all batches; `at_minimum` can use fewer. `options` are those of
    `at_minimum`.

    >>> def fitted(penalty):  # 1/(1 + penalty)
    ...     def loss(p, _):
    ...         return (p - 1) ** 2 + penalty * p**2
    ...
    ...     return gradtx.meta.implicit(loss, gradtx.sgd(0.2), 0.0, steps=50).params
    >>> round(float(jax.grad(fitted)(1.0)), 4)
    -0.25
    """
    problem = Problem("implicit", loss_fn, tx, params, batches, steps, state, key, has_aux)
    for link, leaves in problem.links:
        if isinstance(link, add_decayed_weights) and leaves and link != _without_decay(link):
            raise ValueError(
                "implicit: weight decay in tx leads to a point that is no minimum of the loss. "
                "Set it to 0, and add a penalty to loss_fn."
            )
    run = Run(problem.step, problem.start, problem.data)
    end, reports = scan(lax.stop_gradient(run), problem.steps)

    def mean_loss(params: Arrays) -> Array:
        def at(step: tuple[Array, Arrays]) -> Array:
            return run.step.loss(end._replace(params=params, index=step[0]), step[1])[0]

        if not problem.data and key is None:
            return at((end.index, []))
        indices = problem.start.index + jnp.arange(problem.steps, dtype=end.index.dtype)
        return lax.map(jax.checkpoint(at), (indices, problem.data)).mean()

    solution = _minimum(mean_loss, end.params, lax.stop_gradient(problem.start.params), **options)
    return problem.result(end._replace(params=solution), reports)


def _without_decay(link: add_decayed_weights) -> add_decayed_weights:
    return jax.tree.map(lambda x: np.zeros(np.shape(x)), link)


def at_minimum(loss: Callable[[PyTree], Array], params: PyTree, **options: Any) -> PyTree:
    """`params`, with the derivatives of a minimum of `loss` by whatever `loss` closes over.

    It raises an error if `params` is far from a minimum, or if a solve for a derivative does not
    converge. Under `jit` that is a `JaxRuntimeError`, raised when the result is computed.

    Args:
        loss: A function of the params alone.
        params: The minimum, however it was found.
        **options: Any of these.
            `solver`: `conjugate_gradient()`, `neumann()`, or a function `(matvec, b) -> x`.
            `damping`: Added to the Hessian's diagonal, for one that is singular. Default 0.
            `tolerance`: The largest residual of a solve, relative to b. Default 1e-3.
            `max_distance`: How far the lowest point along the gradient may be, relative to the
            params' norm. Default 0.01. Either limit accepts anything finite at `math.inf`.
    """
    layout = Layout(params)
    floats = {i: strongly_typed(x) for i, x in enumerate(layout.leaves) if is_trainable(x)}

    def whole(leaves: Arrays) -> PyTree:
        return layout.build(dict(enumerate(layout.leaves)) | dict(zip(floats, leaves, strict=True)))

    def checked_loss(leaves: Arrays) -> Array:
        return as_loss(loss(whole(leaves)), "at_minimum: loss")

    point = lax.stop_gradient(list(floats.values()))
    return whole(_minimum(checked_loss, point, point, **options))


def _minimum(
    loss: Callable[[Arrays], Array],
    point: Arrays,
    start: Arrays,
    *,
    solver: Solver = conjugate_gradient(),  # noqa: B008
    damping: Any = 0.0,
    tolerance: float = 1e-3,
    max_distance: float = 1e-2,
) -> Arrays:
    def from_real(reals: Arrays) -> Arrays:
        return [
            (lax.complex(x[0], x[1]) if jnp.iscomplexobj(p) else x).astype(p.dtype)
            for x, p in zip(reals, point, strict=True)
        ]

    reals = [jnp.stack([p.real, p.imag]) if jnp.iscomplexobj(p) else widen(p) for p in point]
    objective = trace(lambda reals: loss(from_real(reals)), reals)

    def gradient(x: Arrays) -> Arrays:
        # The damping is that of a penalty on the distance from the point, which is 0 there.
        return [
            g + damping * (a - b) for g, a, b in zip(jax.grad(objective)(x), x, reals, strict=True)
        ]

    def solve(matvec: Matvec, b: Arrays) -> Arrays:
        # Solvers square b, which may underflow, and some divide by its norm.
        size = global_norm(b)
        unit = [safe_divide(x, size).astype(x.dtype) for x in b]
        found = [jnp.where(size == 0, 0, x) for x in solver(matvec, unit)]
        residual = global_norm(jax.tree.map(jnp.subtract, matvec(found), unit))
        found = _unless(found, residual, tolerance, _NOT_CONVERGED)
        return [x * size.astype(x.dtype) for x in found]

    def tangent_solve(matvec: Matvec, b: Arrays) -> Arrays:
        symmetric = not objective.has_foreign_derivatives
        return lax.custom_linear_solve(matvec, b, solve, solve, symmetric=symmetric)

    def check(gradient: Matvec, x: Arrays) -> Arrays:
        g, product = jax.linearize(gradient, x)
        steepness = global_norm(g)
        downhill = [safe_divide(x, steepness).astype(x.dtype) for x in g]
        distance = steepness / abs(vdot(downhill, product(downhill)))
        scale = jnp.maximum(global_norm(x), global_norm(start))
        return _unless(x, jnp.where(steepness == 0, 0, distance / scale), max_distance, _NO_MINIMUM)

    return from_real(lax.custom_root(gradient, reals, check, tangent_solve))


_NOT_CONVERGED = (
    "An implicit gradient's linear solve did not converge: its relative residual is {found:.3g}, "
    "and the tolerance is {limit:g}. Give the solver more steps, add damping if the Hessian is "
    "not positive definite, or raise the tolerance to accept an approximation."
)
_NO_MINIMUM = (
    "An implicit gradient needs a minimum, but the loss still falls for a distance of {found:.3g} "
    "times the params' norm, and max_distance is {limit:g}. Train for longer, use unroll, or raise "
    "max_distance to accept an approximation."
)


def _unless(result: Arrays, found: Array, limit: float, problem: str) -> Arrays:
    """`result`, which cannot be computed without the check that `found` is within `limit`."""

    def check(found: np.ndarray) -> np.ndarray:
        if not (math.isfinite(worst := float(np.max(found, initial=0))) and worst <= limit):
            raise FloatingPointError(problem.format(found=worst, limit=limit))
        return np.ones(found.shape, bool)

    flag = jax.ShapeDtypeStruct((), bool)
    passed = jax.pure_callback(check, flag, found, vmap_method="expand_dims")
    return [jnp.where(passed, x, jnp.nan) for x in result]
