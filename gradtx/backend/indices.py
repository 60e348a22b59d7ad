"""Integers that can be moved, sliced and stacked, but that refuse arithmetic.

A pytree's leaves are open to `jax.tree.map` and `psum`, which would add or scale row numbers along
with the values. JAX's one dtype without arithmetic is that of random keys, so they are held in such
a dtype. Its name shows in JAX's error, and says what to do.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.backend.lowering import extend

_ADVICE = "row numbers of a SparseRows: use gradtx.tree, its .rows and .values, or .todense()"
_NOT_RANDOM: dict[str, Any] = dict.fromkeys(("seed", "split", "random_bits", "fold_in"))


@functools.cache
def _impl() -> Any:
    define = extend().random.define_prng_impl
    return define(key_shape=(1,), name="gradtx_rows", tag=_ADVICE, **_NOT_RANDOM)


def sealed(indices: Any) -> Any:
    """An array of integers, closed to arithmetic."""
    limits = jnp.iinfo(jnp.int32)
    indices = jnp.asarray(indices).astype(int).clip(limits.min, limits.max).astype(jnp.int32)
    return jax.random.wrap_key_data(indices.astype(jnp.uint32)[..., None], impl=_impl())


def unsealed(x: Any) -> Any:
    """The inverse of `sealed`. Anything else passes unchanged."""
    is_sealed = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(x)[..., 0].astype(jnp.int32) if is_sealed else x
