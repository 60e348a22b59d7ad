"""Stochastic rounding: up as often as a value's place between two 16-bit numbers says.

The random bits are a hash of the step, the leaf's path, the slot's name and the element's index.
So they need no key in the state, and do not depend on how the arrays are sharded.
"""

import functools
import operator
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gradtx.backend.shards import explicit_spec
from gradtx.numerics import refuse_derivatives, round_to, sharded_like, straight_through, widen

_GOLDEN = np.uint32(0x9E3779B9)  # 2³² over the golden ratio
_NO_DERIVATIVE = (
    "stochastic_rounding cannot be differentiated through a 16-bit state, whose derivatives would "
    "be rounded too. Differentiate the optimizer without it, or use evolution strategies."
)


def leaf_keys(count: Array, paths: dict[int, tuple[str, ...]]) -> dict[int, tuple[Array, Array]]:
    """For each of these leaves, what selects its random bits at this step."""
    of_step = _mixed(count.astype(np.uint32) * _GOLDEN)
    # Numbers that XLA cannot see let leaves of one shape share their compiled kernels.
    of_paths = lax.optimization_barrier({i: _checksum("/".join(x)) for i, x in paths.items()})
    return {i: (of_step, x) for i, x in of_paths.items()}


def rounded_slot(x: Array, dtype: DTypeLike, key: Any, name: str) -> Array:
    x = refuse_derivatives(x, _NO_DERIVATIVE)
    return _rounded(x, dtype, _random_bits(x, key, name)).astype(dtype)


@jax.jit
def rounded_move(step: Array, param: Array, key: Any) -> Array:
    """The update that takes a 16-bit parameter to the rounded sum of itself and the step."""
    step = sharded_like(step.astype(np.float32), param)
    total = lax.stop_gradient(widen(param) + step)
    move = _rounded(total, param.dtype, _random_bits(total, key, "")) - widen(param)
    return straight_through(round_to(move, param.dtype), step).astype(param.dtype)


def _checksum(text: str) -> np.uint32:
    return np.uint32(zlib.crc32(text.encode()))


def _mixed(x: Array) -> Array:
    """Wellons's lowbias32 hash, without the last shift, which only its low bits need."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    return (x ^ (x >> 15)) * np.uint32(0x846CA68B)


def _random_bits(x: Array, key: Any, name: str) -> Array:
    sharding = jax.typeof(x).sharding if any(explicit_spec(x)) else None
    places = [
        lax.broadcasted_iota(np.uint32, x.shape, axis, out_sharding=sharding)
        for axis in range(x.ndim)
    ]
    # Work on one axis alone would become a vector, and XLA would merge the kernels that share it.
    index = functools.reduce(operator.xor, places, jnp.zeros((), np.uint32))
    for place in places[:-1]:
        index = index * _GOLDEN + place
    of_step, of_path = key
    return _mixed(((index ^ of_path) + of_step) ^ _checksum(name))


def _rounded(x: Array, dtype: DTypeLike, random: Array) -> Array:
    """A float32 x, with random bits added below those that `dtype` keeps, and then cut off."""
    narrow, wide = jnp.finfo(dtype), jnp.finfo(np.float32)
    if narrow.nexp < wide.nexp:
        # Subnormal numbers are as far apart as those just above them.
        tiny = float(narrow.tiny)
        shift = jnp.where(abs(x) < tiny, jnp.copysign(tiny, x), 0)
        return _truncated(x + shift, wide.nmant - narrow.nmant, random) - shift
    return _truncated(x, wide.nmant - narrow.nmant, random)


def _truncated(x: Array, dropped: int, random: Array) -> Array:
    bits = lax.bitcast_convert_type(x, np.uint32) + (random >> (32 - dropped))
    cut = lax.bitcast_convert_type(bits & np.uint32(2**32 - 2**dropped), np.float32)
    # The carry could turn a NaN into a zero.
    return jnp.where(jnp.isnan(x), x, cut)
