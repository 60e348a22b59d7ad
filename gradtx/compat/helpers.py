"""Small functions that hand-written transformations use."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradtx.numerics import norm, root_mean_square, shrinkage, straight_through, widen
from gradtx.optax_classes import EmptyState
from gradtx.rules.clipping import unit_axes
from gradtx.typing import ArrayTree, Params


def init_empty_state(params: Params) -> EmptyState:
    """The `init` of a hand-written transformation that has no state.

    Args:
        params: Not used.

    Returns:
        An `EmptyState`.
    """
    return EmptyState()


def safe_increment(count: ArrayLike) -> Array:
    """Adds 1 to a counter, which stops at its type's largest value and does not wrap around.

    Args:
        count: An integer or a float, or an array of them.

    Returns:
        min(count + 1, the largest value), in the same type.

    Examples:
        >>> int(gradtx.safe_increment(jnp.int8(127)))
        127
    """
    count = jnp.asarray(count)
    if jnp.isdtype(count.dtype, ("bool", "complex floating")):
        raise ValueError(f"safe_increment: count must be an integer or a float, got {count.dtype}.")
    info = jnp.iinfo if jnp.issubdtype(count.dtype, jnp.integer) else jnp.finfo
    return count + (count < jnp.array(info(count.dtype).max, count.dtype)).astype(count.dtype)


def safe_norm(
    x: ArrayLike,
    min_norm: ArrayLike,
    ord: int | float | str | None = None,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
) -> Array:
    """A norm with a floor, whose derivative is finite at 0.

    Args:
        x: An array.
        min_norm: The floor.
        ord: The order, as for `jnp.linalg.norm`.
        axis: The axes to reduce. The default is all.
        keepdims: Whether those axes stay, with a length of 1.

    Returns:
        max(‖x‖, min_norm).
    """
    wide = _as_float(x)
    is_small = jnp.linalg.norm(jax.lax.stop_gradient(wide), ord, axis, keepdims=True) <= min_norm
    size = jnp.linalg.norm(jnp.where(is_small, 1, wide), ord, axis, keepdims=True)
    size = _in_type_of(x, jnp.where(is_small, min_norm, size))
    return size if keepdims else size.squeeze(axis)


def safe_root_mean_squares(x: ArrayLike, min_rms: ArrayLike) -> Array:
    """A root mean square with a floor, whose derivative is finite at 0.

    Args:
        x: An array.
        min_rms: The floor.

    Returns:
        max(√mean|x|², min_rms).
    """
    size = root_mean_square(_as_float(x))
    return _in_type_of(x, jnp.where(size <= min_rms, min_rms, size))


def unitwise_norm(x: ArrayLike, axis: int | tuple[int, ...] | None = None) -> Array:
    """The norm of each output unit's weights, as `adaptive_grad_clip` takes it.

    Args:
        x: A weight or its gradient.
        axis: The axes within one unit. The default is that of `adaptive_grad_clip`.

    Returns:
        An array of x's shape, with each element's unit's norm.
    """
    wide = _as_float(x)
    sizes = norm(wide, unit_axes(wide) if axis is None else axis, keepdims=True)
    return _in_type_of(x, jnp.broadcast_to(sizes, wide.shape))


def unitwise_clip(
    g_norm: ArrayLike, max_norm: ArrayLike, grad: ArrayLike, div_eps: ArrayLike = 1e-6
) -> Array:
    """Shrinks each unit of a gradient to a norm.

    Args:
        g_norm: The gradient's `unitwise_norm`.
        max_norm: The bound for each unit.
        grad: The gradient.
        div_eps: The least norm to divide by.

    Returns:
        grad·min(1, max_norm / g_norm).
    """
    is_over = ~jnp.less(g_norm, max_norm)
    return shrinkage(jnp.maximum(g_norm, div_eps), jnp.asarray(max_norm), is_over) * grad


def scale_gradient(inputs: ArrayTree, scale: ArrayLike) -> ArrayTree:
    """The identity, with its derivative multiplied by a factor.

    Args:
        inputs: A pytree.
        scale: The factor. It may be traced.

    Returns:
        `inputs`.

    Examples:
        >>> float(jax.grad(lambda x: gradtx.scale_gradient(x, 0.5) ** 2)(3.0))
        3.0
    """

    def scaled(x: Any) -> Any:
        if not jnp.issubdtype(dtype := jnp.result_type(x), jnp.inexact):
            return x
        return straight_through(x, jax.lax.stop_gradient(jnp.asarray(scale, dtype)) * x)

    return jax.tree.map(scaled, inputs)


def _as_float(x: ArrayLike) -> Array:
    return widen(jnp.asarray(x, jnp.result_type(x, 1.0)))


def _in_type_of(x: ArrayLike, size: Array) -> Array:
    """A hand-written state keeps its types only if these helpers do."""
    return size.astype(jnp.finfo(jnp.result_type(x, 1.0)).dtype)
