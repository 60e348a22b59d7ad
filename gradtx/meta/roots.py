"""Derivatives of the solution of an equation, by the implicit function theorem."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.meta.runtime import require
from gradtx.meta.solvers import Matvec, Solver, conjugate_gradient, gmres
from gradtx.meta.step import Arrays
from gradtx.meta.traced import trace
from gradtx.numerics import safe_divide, widen
from gradtx.pytrees import global_norm, vdot, where
from gradtx.pytrees.arithmetic import random_like

OPTIONS = "solver", "damping", "tolerance", "max_distance", "return_status"

_NOT_CONVERGED = (
    "An implicit gradient's linear solve did not converge: its relative residual is {found:.3g}, "
    "and the tolerance is {limit:g}. Give the solver more steps, add damping if the Hessian is "
    "not positive definite, or raise the tolerance to accept an approximation."
)
_TOO_FAR = (
    "An implicit gradient needs a minimum or a fixed point, but the Newton step that remains is "
    "{found:.3g} times the params' norm, and max_distance is {limit:g}. Train for longer, use "
    "unroll, or raise max_distance to accept an approximation."
)
_CURVATURE = (
    "An implicit gradient needs a minimum, but the loss curves downwards here. Train for longer, "
    "or add damping."
)
_SMALLEST_SCALE = 1e-3


class Status(NamedTuple):
    """Whether an implicit gradient can be trusted. Under `vmap` each task has its own.

    Args:
        converged: Whether both numbers are within their limits, and no solve met a maximum.
        distance: The Newton step that remains, relative to the point's norm.
        residual: The relative residual of a linear solve with a random right-hand side.
    """

    converged: Array
    distance: Array
    residual: Array


def as_reals(arrays: Arrays) -> Arrays:
    return [jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else widen(x) for x in arrays]


def from_reals(reals: Arrays, like: Arrays) -> Arrays:
    return [
        (lax.complex(x[0], x[1]) if jnp.iscomplexobj(p) else x).astype(p.dtype)
        for x, p in zip(reals, like, strict=True)
    ]


def differentiable_root(
    equation: Callable[[Arrays], Arrays],
    point: Arrays,
    start: Arrays,
    is_gradient: Any,
    is_symmetric: bool = False,
    *,
    solver: Solver | None = None,
    damping: Any = 0.0,
    tolerance: float | None = None,
    max_distance: float = 1e-2,
    return_status: bool = False,
) -> tuple[Arrays, Status | None]:
    """`point`, with the derivatives that keep `equation(as_reals(point))` at zero.

    `is_gradient`, which may be traced, says that the equation is the gradient of a loss.
    """
    if isinstance(solver, type) or not (solver is None or callable(solver)):
        raise TypeError(
            f"The solver must be like conjugate_gradient(), with brackets: got {solver}."
        )
    if not point:
        return point, Status(jnp.array(True), jnp.zeros(()), jnp.zeros(()))
    if tolerance is None:
        tolerance = max(1e-3, *(4 * float(jnp.finfo(p.dtype).eps) for p in point))
    if not all(isinstance(limit, numbers.Real) for limit in (tolerance, max_distance)):
        raise TypeError("tolerance and max_distance must be Python numbers.")
    reals = as_reals(point)
    traced = trace(equation, reals)
    if any(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves((traced, reals))):
        raise TypeError(
            "JAX's linear solvers, and so implicit gradients, cannot take values that vary inside "
            "shard_map. Use vmap under a sharded jit, or pmap."
        )

    def damped(function: Matvec, center: Arrays) -> Matvec:
        # The damping is that of a penalty on the distance from the point, which is 0 there.
        return lambda x: [
            y + damping * (a - b) for y, a, b in zip(function(x), x, center, strict=True)
        ]

    def attempt(matvec: Matvec, b: Arrays) -> tuple[Arrays, Array, Array]:
        """The solver's answer, its relative residual, and whether the loss curves down along it."""
        # Solvers square b, which may underflow, and some divide by its norm.
        size = global_norm(b)
        unit = [safe_divide(x, size).astype(x.dtype) for x in b]
        found = (solver or _default_solver(is_gradient))(matvec, unit)
        found = [jnp.where(size == 0, 0, x) for x in found]
        residual = global_norm(jax.tree.map(jnp.subtract, matvec(found), unit))
        is_maximum = is_gradient & (tolerance < math.inf) & (vdot(unit, found) < 0)
        return [x * size.astype(x.dtype) for x in found], residual, is_maximum

    def solve(matvec: Matvec, b: Arrays) -> Arrays:
        found, residual, is_maximum = attempt(matvec, b)
        if return_status:
            return [jnp.where((residual <= tolerance) & ~is_maximum, x, jnp.nan) for x in found]
        return require(
            require(found, residual, tolerance, _NOT_CONVERGED), is_maximum, 0, _CURVATURE
        )

    def tangent_solve(matvec: Matvec, b: Arrays) -> Arrays:
        return lax.custom_linear_solve(matvec, b, solve, solve, symmetric=is_symmetric)

    left, product = jax.linearize(damped(lax.stop_gradient(traced), reals), reals)
    remaining = attempt(product, left)[0] if max_distance < math.inf else left
    scale = jnp.maximum(jnp.maximum(global_norm(reals), global_norm(start)), _SMALLEST_SCALE)
    distance, status = lax.stop_gradient(global_norm(remaining) / scale), None
    if return_status:
        _, residual, is_maximum = attempt(product, random_like(jax.random.key(0), reals))
        is_near = jnp.isfinite(distance) & (distance <= max_distance)
        converged = is_near & (residual <= tolerance) & ~is_maximum
        status = lax.stop_gradient(Status(converged, distance, residual))
        # At a point that has diverged, even a cotangent of 0 would turn to NaN.
        center = where(
            converged, reals, [jnp.where(jnp.isfinite(x), x, 0) for x in as_reals(start)]
        )
    else:
        center = require(reals, distance, max_distance, _TOO_FAR)
    center = lax.stop_gradient(center)
    root = lax.custom_root(damped(traced, center), center, lambda _, x: x, tangent_solve)
    return from_reals(where(status.converged, root, reals) if status else root, point), status


def _default_solver(is_gradient: Any) -> Solver:
    if isinstance(is_gradient, bool):
        return conjugate_gradient() if is_gradient else gmres()
    return lambda matvec, b: lax.cond(
        is_gradient, lambda: conjugate_gradient()(matvec, b), lambda: gmres()(matvec, b)
    )
