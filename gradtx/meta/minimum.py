"""Derivatives of a minimum or a fixed point, however it was found."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.meta.inputs import as_loss, check_options
from gradtx.meta.modules import Model
from gradtx.meta.roots import OPTIONS, Status, as_reals, differentiable_root, from_reals
from gradtx.meta.step import Arrays
from gradtx.meta.traced import trace
from gradtx.pytrees import PyTree


def at_minimum(loss: Callable[[PyTree], Array], params: PyTree, **options: Any) -> PyTree:
    """Gives params the derivatives of a minimum, with respect to whatever the loss closes over.

        ∂params/∂θ = −H⁻¹·∂²loss/∂params∂θ,   with H the Hessian

    Args:
        loss: A function of the params alone.
        params: The minimum, however it was found.
        **options: Any of these.
            `solver`: `conjugate_gradient()`, which is the default, `gmres()`, `neumann()`, or a
            function `(matvec, b) -> x`.
            `damping`: Added to the Hessian's diagonal, for one that is singular. Default 0.
            `tolerance`: The largest residual of a solve, relative to b. Default 1e-3, and more
            for 16-bit params.
            `max_distance`: The longest Newton step that may remain, relative to the params' norm.
            Default 0.01. Either limit accepts anything finite at `math.inf`.
            `return_status`: Whether to return a `Status` too, and raise no error. Params that have
            not converged then count as constants.

    Returns:
        `params`, or with `return_status` the pair `(params, status)`.

    Raises:
        JaxRuntimeError: If `params` is far from a minimum, or a solve does not converge. The last
            line of the message has the cause.

    References:
        Lorraine et al., 2020, https://arxiv.org/abs/1911.02590
    """
    check_options("at_minimum", options, OPTIONS)
    model = Model(params)

    def checked_loss(leaves: Arrays) -> Array:
        return as_loss(loss(model.with_floats(leaves)), "at_minimum: loss")

    point = lax.stop_gradient(list(model.floats.values()))
    leaves, status = minimum(checked_loss, point, point, options)
    return with_status(model.with_floats(leaves), status, options)


def at_fixed_point(
    step_fn: Callable[[PyTree, PyTree], PyTree], point: PyTree, hyper: PyTree, **options: Any
) -> PyTree:
    """Gives a point the derivatives of the solution of point = step_fn(point, hyper).

        ∂point/∂hyper = (I − ∂step_fn/∂point)⁻¹·∂step_fn/∂hyper

    Args:
        step_fn: One step of any iteration, such as projected or proximal gradient descent.
            Derivatives also reach whatever it closes over.
        point: The fixed point, however it was found. Leaves that are not floats stay as they are.
        hyper: Any pytree.
        **options: Those of `at_minimum`. The default solver is `gmres()`.

    Returns:
        `point`, or with `return_status` the pair `(point, status)`.

    Examples:
        >>> def root(a):  # Heron's iteration rests at √a.
        ...     return gradtx.meta.at_fixed_point(lambda x, a: (x + a / x) / 2, 2.0, a)
        >>> round(float(jax.grad(root)(4.0)), 4)
        0.25

    References:
        Blondel et al., 2022, https://arxiv.org/abs/2105.15183
    """
    check_options("at_fixed_point", options, OPTIONS)
    model, what = Model(point), "at_fixed_point: step_fn's result"
    leaves = lax.stop_gradient(list(model.floats.values()))

    def equation(reals: Arrays) -> Arrays:
        returned = step_fn(model.with_floats(from_reals(reals, leaves)), hyper)
        after = model.layout.view(returned, what)
        for i, x in model.floats.items():
            if after[i] is None or jnp.shape(after[i]) != x.shape:
                raise ValueError(f"{what} needs the shape {x.shape} at {model.layout.describe(i)}.")
        moved = [jnp.asarray(after[i], x.dtype) for i, x in model.floats.items()]
        return jax.tree.map(jnp.subtract, reals, as_reals(moved))

    solution, status = differentiable_root(equation, leaves, leaves, False, **options)
    return with_status(model.with_floats(solution), status, options)


def minimum(
    loss: Callable[[Arrays], Array], point: Arrays, start: Arrays, options: dict[str, Any]
) -> tuple[Arrays, Status | None]:
    objective = trace(lambda reals: loss(from_reals(reals, point)), as_reals(point))
    is_symmetric = not objective.has_foreign_derivatives
    return differentiable_root(jax.grad(objective), point, start, True, is_symmetric, **options)


def with_status(result: Any, status: Status | None, options: dict[str, Any]) -> Any:
    return (result, status) if options.get("return_status") else result
