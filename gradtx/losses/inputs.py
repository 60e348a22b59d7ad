"""Checks on a loss's arguments, and the pieces that keep its derivatives finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradtx.backend.cpu import masked_sum_or_gather
from gradtx.backend.shards import explicit_spec, resharded
from gradtx.numerics import widen

Axis = int | tuple[int, ...] | None


def floats(x: ArrayLike, what: str) -> Array:
    """A model's output, with at least 32 bits."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{what} must be floats, got {x.dtype}. Are the arguments swapped?")
    return widen(x)


def beside(x: Array, other: ArrayLike, what: str) -> Array:
    """Targets for x, as floats. Refuses shapes such as (n, 1) and (n,), which make (n, n)."""
    y = jnp.asarray(other)
    sides = list(zip(x.shape[::-1], y.shape[::-1], strict=False))
    longer = 0 if x.ndim > y.ndim else 1
    stretched = {side.index(1) for side in sides if side[0] != side[1] and 1 in side}
    fits = all(a == b or 1 in (a, b) for a, b in sides)
    if not fits or (x.ndim != y.ndim and longer in stretched):
        raise ValueError(
            f"{what} have shape {y.shape}, which does not match the predictions' shape {x.shape}."
            + " Broadcasting would pair each prediction with every target." * fits
        )
    if jnp.iscomplexobj(y):
        raise TypeError(f"{what} must be real, got {y.dtype}.")
    return y.astype(np.promote_types(x.dtype, widen(y).dtype) if y.dtype.kind == "f" else x.dtype)


def class_axes(x: Array, axis: Axis) -> tuple[int, ...]:
    return (
        tuple(range(x.ndim))
        if axis is None
        else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    )


def distributions(x: Array, labels: ArrayLike, axis: Axis, what: str) -> Array:
    """Labels with a value for each of x's classes."""
    y = jnp.asarray(labels)
    from_the_end = [n - x.ndim for n in class_axes(x, axis)]
    has_classes = all(-n <= y.ndim and y.shape[n] == x.shape[n] for n in from_the_end)
    # With as many classes as examples, class numbers would pass for one row of probabilities.
    if not has_classes or (y.ndim < x.ndim and not jnp.issubdtype(y.dtype, jnp.floating)):
        raise ValueError(
            f"{what} must have a value for each class, in shape {x.shape}, but are {y.dtype} of "
            f"shape {y.shape}. For class numbers, use jax.nn.one_hot, or "
            "softmax_cross_entropy_with_integer_labels."
        )
    return beside(x, y, what)


def class_numbers(x: Array, labels: ArrayLike, axes: tuple[int, ...], what: str) -> Array:
    """Integer labels, with axes of length 1 where x has its classes."""
    y = jnp.asarray(labels)
    if not jnp.issubdtype(y.dtype, jnp.integer):
        raise TypeError(
            f"{what} must be integers, got {y.dtype}. For one-hot labels or probabilities, use "
            "softmax_cross_entropy."
        )
    wanted = tuple(size for n, size in enumerate(x.shape) if n not in axes)
    if y.ndim != len(wanted) or any(
        a != b and 1 not in (a, b) for a, b in zip(y.shape, wanted, strict=True)
    ):
        raise ValueError(
            f"{what} must have one class number for each example, in shape {wanted}, but have "
            f"shape {y.shape}. The predictions have shape {x.shape}."
        )
    return jnp.expand_dims(y, axes)


def chosen(x: Array, labels: Array, axes: tuple[int, ...], less: Any = 0) -> tuple[Array, Array]:
    """Each example's x − less for its class, or NaN if its label is no class, and a mask of those.

    Unlike an index, a mask lets each device keep its share of the classes.
    """
    shape = [size if n in axes else 1 for n, size in enumerate(x.shape)]
    classes = np.prod(shape, dtype=int).item()
    order = [*axes, *(n for n in range(x.ndim) if n not in axes)]
    numbers = jnp.arange(classes).reshape([shape[n] for n in order]).transpose(np.argsort(order))
    if any(spec := explicit_spec(x)):
        numbers = resharded(numbers, [s if n in axes else None for n, s in enumerate(spec)], x)
    labels = labels.astype(numbers.dtype)
    invalid = jnp.where((labels >= -classes) & (labels < classes), 0, jnp.nan).astype(x.dtype)
    mask = (numbers == labels) | (numbers - classes == labels)
    return masked_sum_or_gather(x, less, mask, labels, axes) + invalid.squeeze(axes), mask


def as_mask(x: Array, where: Any, axes: tuple[int, ...]) -> Array | None:
    """`where` for each element of x. It may be given for each example."""
    if where is None:
        return None
    mask = jnp.asarray(where, bool)
    return jnp.expand_dims(mask, axes) if mask.ndim == x.ndim - len(axes) else mask


def masked(x: Array, where: Array | None, fill: float = 0.0) -> Array:
    return x if where is None else jnp.where(where, x, fill)


def shifted(logits: Array, axes: tuple[int, ...], where: Array | None) -> tuple[Array, Array]:
    """The logits' maximum, and their logsumexp without it. That is 0 if all are masked."""
    logits = masked(logits, where, -jnp.inf)
    top = jax.lax.stop_gradient(logits).max(
        axes, keepdims=True, initial=jnp.finfo(logits.dtype).min
    )
    total = jnp.exp(logits - top).sum(axes, keepdims=True)
    return top, jnp.log(jnp.where(total == 0, 1, total))


def log_softmax(logits: Array, axes: tuple[int, ...], where: Array | None = None) -> Array:
    top, normalizer = shifted(logits, axes, where)
    return masked(logits, where, -jnp.inf) - top - normalizer


def weighted(weight: Array, x: Array) -> Array:
    """weight·x, with 0·∞ as 0."""
    return weight * jnp.where((weight == 0) & jnp.isinf(x), 0, x)
