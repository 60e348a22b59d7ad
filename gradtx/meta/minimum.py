"""Derivatives of a minimum, from the condition that its gradient is zero."""

import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.core.effects import Answer, effect_on
from gradtx.core.trees.layout import Layout
from gradtx.meta.inputs import as_loss, check_options, trainable_leaves
from gradtx.meta.minimizer import require_minimizer
from gradtx.meta.problem import Problem, Unrolled
from gradtx.meta.runtime import require
from gradtx.meta.solvers import Matvec, Solver, conjugate_gradient
from gradtx.meta.step import Arrays, Run
from gradtx.meta.sweep import untracked_scan
from gradtx.meta.traced import trace
from gradtx.numerics import safe_divide, widen
from gradtx.pytrees import PyTree, global_norm, vdot

_NOT_CONVERGED = (
    "An implicit gradient's linear solve did not converge: its relative residual is {found:.3g}, "
    "and the tolerance is {limit:g}. Give the solver more steps, add damping if the Hessian is "
    "not positive definite, or raise the tolerance to accept an approximation."
)
_NO_MINIMUM = (
    "An implicit gradient needs a minimum, but the Newton step that remains is {found:.3g} "
    "times the params' norm, and max_distance is {limit:g}. Train for longer, use unroll, or raise "
    "max_distance to accept an approximation."
)
_CURVATURE = (
    "An implicit gradient needs a minimum, but the loss curves downwards here. Train for longer, "
    "or add damping."
)
_OPTIONS = "solver", "damping", "tolerance", "max_distance"
_SMALLEST_SCALE = 1e-3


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
    over. A minimum does not depend on the start or on `tx`. Each Hessian product reads all batches,
    and `at_minimum` can use fewer.

    Args:
        **options: Those of `at_minimum`.

    Returns:
        An `Unrolled`, in which only `params` has derivatives.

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
    check_options("implicit", options, _OPTIONS)
    problem = Problem("implicit", loss_fn, tx, params, batches, steps, state, key, has_aux)
    run = Run(problem.step, problem.start, problem.data)
    end, reports = untracked_scan(run, problem.steps)
    # A leaf whose step is always zero is a constant, and not a part of the minimum.
    free = [effect_on(problem.plan, i).moves is not Answer.NO for i in problem.moving]

    def with_constants(part: Arrays) -> Arrays:
        new, pairs = iter(part), zip(free, problem.start.params, strict=True)
        return [widen(next(new)) if flag else x for flag, x in pairs]

    def mean_loss(params: Arrays) -> Array:
        def at(step: tuple[Array, Arrays]) -> Array:
            return run.step.loss(end._replace(params=params, index=step[0]), step[1])[0]

        if not problem.data and key is None:
            return at((end.index, []))
        indices = problem.start.index + jnp.arange(problem.steps, dtype=end.index.dtype)
        return lax.map(jax.checkpoint(at), (indices, problem.data)).mean()

    point, start = (
        list(itertools.compress(lax.stop_gradient(problem.in_own_types(params)), free))
        for params in (require_minimizer(problem, end.params, mean_loss), problem.start.params)
    )
    solution = _minimum(lambda part: mean_loss(with_constants(part)), point, start, **options)
    return problem.result(end._replace(params=with_constants(solution)), reports)


def at_minimum(loss: Callable[[PyTree], Array], params: PyTree, **options: Any) -> PyTree:
    """Gives params the derivatives of a minimum, with respect to whatever the loss closes over.

        ∂params/∂θ = −H⁻¹·∂²loss/∂params∂θ,   with H the Hessian

    Args:
        loss: A function of the params alone.
        params: The minimum, however it was found.
        **options: Any of these.
            `solver`: `conjugate_gradient()`, `neumann()`, or a function `(matvec, b) -> x`.
            `damping`: Added to the Hessian's diagonal, for one that is singular. Default 0.
            `tolerance`: The largest residual of a solve, relative to b. Default 1e-3, and more
            for 16-bit params.
            `max_distance`: The longest Newton step that may remain, relative to the params' norm.
            Default 0.01. Either limit accepts anything finite at `math.inf`.

    Returns:
        `params`.

    Raises:
        JaxRuntimeError: If `params` is far from a minimum, or a solve does not converge. The last
            line of the message has the cause.

    References:
        Lorraine et al., 2020, https://arxiv.org/abs/1911.02590
    """
    check_options("at_minimum", options, _OPTIONS)
    layout = Layout(params)
    floats = trainable_leaves(params)

    def all_params(leaves: Arrays) -> PyTree:
        return layout.replace(dict(zip(floats, leaves, strict=True)))

    def checked_loss(leaves: Arrays) -> Array:
        return as_loss(loss(all_params(leaves)), "at_minimum: loss")

    point = lax.stop_gradient(list(floats.values()))
    return all_params(_minimum(checked_loss, point, point, **options))


def _minimum(
    loss: Callable[[Arrays], Array],
    point: Arrays,
    start: Arrays,
    *,
    solver: Solver = conjugate_gradient(),  # noqa: B008
    damping: Any = 0.0,
    tolerance: float | None = None,
    max_distance: float = 1e-2,
) -> Arrays:
    if isinstance(solver, type) or not callable(solver):
        raise TypeError(
            f"The solver must be like conjugate_gradient(), with brackets: got {solver}."
        )
    if not point:
        return point
    if tolerance is None:
        tolerance = max(1e-3, *(4 * float(jnp.finfo(p.dtype).eps) for p in point))
    if not all(isinstance(limit, numbers.Real) for limit in (tolerance, max_distance)):
        raise TypeError("tolerance and max_distance must be Python numbers.")

    def from_real(reals: Arrays) -> Arrays:
        return [
            (lax.complex(x[0], x[1]) if jnp.iscomplexobj(p) else x).astype(p.dtype)
            for x, p in zip(reals, point, strict=True)
        ]

    reals = [jnp.stack([p.real, p.imag]) if jnp.iscomplexobj(p) else widen(p) for p in point]
    objective = trace(lambda reals: loss(from_real(reals)), reals)

    if any(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves((objective, reals))):
        raise TypeError(
            "JAX's linear solvers, and so implicit gradients, cannot take values that vary inside "
            "shard_map. Use vmap under a sharded jit, or pmap."
        )

    def gradient(x: Arrays) -> Arrays:
        # The damping is that of a penalty on the distance from the point, which is 0 there.
        return [
            g + damping * (a - b) for g, a, b in zip(jax.grad(objective)(x), x, reals, strict=True)
        ]

    def attempt(matvec: Matvec, b: Arrays) -> tuple[Arrays, Array]:
        """The solver's answer, and its relative residual."""
        # Solvers square b, which may underflow, and some divide by its norm.
        size = global_norm(b)
        unit = [safe_divide(x, size).astype(x.dtype) for x in b]
        found = [jnp.where(size == 0, 0, x) for x in solver(matvec, unit)]
        residual = global_norm(jax.tree.map(jnp.subtract, matvec(found), unit))
        return [x * size.astype(x.dtype) for x in found], residual

    def solve(matvec: Matvec, b: Arrays) -> Arrays:
        found, residual = attempt(matvec, b)
        found = require(found, residual, tolerance, _NOT_CONVERGED)
        return require(
            found, -jnp.sign(vdot(b, found)), 0 if tolerance < math.inf else 1, _CURVATURE
        )

    def tangent_solve(matvec: Matvec, b: Arrays) -> Arrays:
        symmetric = not objective.has_foreign_derivatives
        return lax.custom_linear_solve(matvec, b, solve, solve, symmetric=symmetric)

    def check(gradient: Matvec, x: Arrays) -> Arrays:
        def product(v: Arrays) -> Arrays:
            return jax.jvp(gradient, (x,), (v,))[1]

        remaining = attempt(product, gradient(x))[0] if max_distance < math.inf else gradient(x)
        scale = jnp.maximum(jnp.maximum(global_norm(x), global_norm(start)), _SMALLEST_SCALE)
        return require(x, global_norm(remaining) / scale, max_distance, _NO_MINIMUM)

    return from_real(lax.custom_root(gradient, reals, check, tangent_solve))
