"""Reductions of one leaf. Inside `across_shards`, those over all axes cover the whole leaf."""

import contextlib
import contextvars
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.numerics.elementwise import abs_sq, is_narrow, safe_sqrt
from gradtx.numerics.shards import (
    add_shards,
    explicit_spec,
    may_be_split,
    shard_count,
    spanned_axes,
)
from gradtx.numerics.staging import is_large, reread

_FOLD = 8
_UNSTORED = contextvars.ContextVar[tuple[Array, ...]]("unstored", default=())


def total(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """Σx, over some axes or all."""
    result = jnp.sum(x, axis, keepdims=keepdims)
    is_whole = axis is None or np.size(axis) == jnp.ndim(x)
    return add_shards(result, *spanned_axes([x])) if is_whole else result


def whole_size(x: Array) -> int:
    """The number of elements that `total` adds up."""
    return x.size * shard_count(x)


def sum_of_squares(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """Σ|x|², over some axes or all."""
    if axis is None and not keepdims and _is_unstored(x):
        return add_shards(_squares_as_they_come(x, tuple(range(x.ndim))), *spanned_axes([x]))
    return total(abs_sq(x), axis, keepdims)


def squares_along(x: Array, axes: Iterable[int]) -> list[Array]:
    """Σ|x|² along each of several axes, with no array of the squares."""
    sums = []
    for axis in axes:
        if _is_unstored(x):
            sums.append(_squares_as_they_come(x, (axis,)))
        else:
            # Reread, or XLA would store the squares to share them with the next sum.
            sums.append(sum_of_squares(x := reread(x), axis))
    return sums


@contextlib.contextmanager
def unstored(arrays: Iterable[Array]) -> Iterator[None]:
    """Names arrays that are not in memory, which a norm should compute as it goes."""
    token = _UNSTORED.set(tuple(x for x in arrays if is_large(x) and not may_be_split(x)))
    try:
        yield
    finally:
        _UNSTORED.reset(token)


def is_converted(x: Array) -> bool:
    """Whether x is widened, or taken apart, on its way into a sum of squares."""
    return is_narrow(x.dtype) or jnp.iscomplexobj(x)


def _is_unstored(x: Array) -> bool:
    return any(x is other for other in _UNSTORED.get())


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _squares_as_they_come(x: Array, axes: tuple[int, ...]) -> Array:
    """Σ|x|² along some axes of an array that is not in memory.

    On a CPU, XLA stores whatever goes into a plain sum. A short reduction that it does not know
    for one is fused with the work before it, and leaves an eighth as much to store.
    """
    axis = max(axes, key=lambda n: (x.shape[n] % _FOLD == 0, x.shape[n]))
    if x.shape[axis] < _FOLD:
        return abs_sq(x).sum(axes)

    def folded(x: Array) -> Array:
        most, rest = jnp.split(x, [x.shape[axis] // _FOLD * _FOLD], axis)
        squares = abs_sq(most).reshape(*x.shape[:axis], _FOLD, -1, *x.shape[axis + 1 :])
        fewer = lax.reduce(squares, np.zeros((), squares.dtype), lambda a, b: abs(a + b), [axis])
        return fewer.sum(axes) + abs_sq(rest).sum(axes)

    return lax.platform_dependent(x, cpu=folded, default=lambda x: abs_sq(x).sum(axes))


_squares_as_they_come.defjvp(lambda axes, xs, ts: jax.jvp(lambda x: abs_sq(x).sum(axes), xs, ts))


def norm(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """√Σ|x|², whose derivatives are 0 at 0."""
    return safe_sqrt(sum_of_squares(x, axis, keepdims))


def root_mean_square(x: Array) -> Array:
    """√mean|x|², which is 0 for an empty array."""
    return norm(x) / max(whole_size(x), 1) ** 0.5


def contract(x: Array, y: Array) -> Array:
    """Σ x·y over all axes of y, which are the last of x."""
    return add_shards(local_contract(x, y), *spanned_axes([y]))


def local_contract(x: Array, y: Array) -> Array:
    """One shard's part of `contract`."""
    # A contraction stores no products, and taking all axes at once gathers no shards.
    is_split = any(explicit_spec(x) + explicit_spec(y))
    whole = jax.typeof(y).sharding.update(spec=jax.P()) if is_split else None
    return jnp.tensordot(x, y, y.ndim, precision="highest", out_sharding=whole)
