"""Reductions of one leaf. Inside `across_shards`, those over all axes cover the whole leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.numerics.elementwise import abs_sq, safe_sqrt
from gradtx.numerics.shards import add_shards, explicit_spec, shard_count, spanned_axes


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
    return total(abs_sq(x), axis, keepdims)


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
