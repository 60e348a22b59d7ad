"""Reductions of one leaf. Inside `across_shards`, those over all axes cover the whole leaf."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.backend import cpu
from gradtx.backend.shards import add_shards, explicit_spec, shard_count, spanned_axes
from gradtx.numerics.elementwise import abs_sq, safe_sqrt


def total(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """Returns Σx. Inside `across_shards`, a sum over all axes covers all shards."""
    result = jnp.sum(x, axis, keepdims=keepdims)
    is_scalar = axis is None or np.size(axis) == jnp.ndim(x)
    return add_shards(result, *spanned_axes([x])) if is_scalar else result


def whole_size(x: Array) -> int:
    """Returns the number of elements in all shards of x."""
    return x.size * shard_count(x)


def sum_of_squares(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """Returns Σ|x|², which covers shards as `total` does."""
    if axis is None and not keepdims and isinstance(x, Array):
        (result,) = cpu.squares_along(abs_sq, x, [tuple(range(x.ndim))])
        return add_shards(result, *spanned_axes([x]))
    return total(abs_sq(x), axis, keepdims)


def squares_along(x: Array, axes: Iterable[int]) -> list[Array]:
    """Σ|x|² along each of several axes, with no array of the squares."""
    return cpu.squares_along(abs_sq, x, [(axis,) for axis in axes])


@jax.jit
def count_not_finite(x: Array) -> Array:
    """The number of NaNs and infinities."""
    flags = ((test(x).astype(jnp.int32), 0, lax.add) for test in (jnp.isnan, jnp.isinf))
    nans, infinities = cpu.fused_reduce(*flags, axes=range(x.ndim))
    return nans + infinities


def has_nan(x: Array) -> Array:
    """Whether any element is NaN."""

    def by_squares() -> Array:
        # This spans shards, and on a CPU stores no flag for each element.
        return jnp.isnan(sum_of_squares(x))

    if any(spanned_axes([x])):
        return by_squares()
    return lax.platform_dependent(cpu=by_squares, default=lambda: jnp.isnan(x).any())


def norm(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """Returns √Σ|x|², whose derivatives are 0 at 0. It covers shards as `total` does."""
    return safe_sqrt(sum_of_squares(x, axis, keepdims))


def root_mean_square(x: Array) -> Array:
    """Returns √mean|x|² over all shards, and 0 for an empty array."""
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
