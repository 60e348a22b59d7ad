"""Slots in 8 or 16 bits: an integer code for each element, and a scale for each block.

An element is ±scale·(code/largest code)⁴. That is fine near the block's largest element, and still
spans the range of a squared gradient. An outlier in a second moment would leave its neighbours no
code, so such a block takes the 16th power of an unsigned code, and says so by a negative scale.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.backend.cpu import fused_reduce
from gradtx.backend.gpu import fused_with
from gradtx.backend.shards import device_count, explicit_spec, resharded, sharded_like
from gradtx.core.trees.layout import CODES
from gradtx.numerics import cast, gathered, refuse_derivatives, safe_divide, working_dtype
from gradtx.numerics.elementwise import ZERO
from gradtx.pytrees.sparse import Entries

Quantized = dict[str, Array]
SCALES = "block_scales"
SMALLEST_LEAF = 4096

_BLOCK_SIZE, _LARGEST_BLOCK = 64, 512
# Below this code, rounding a divisor down would make a step up to four times too long.
_LEAST_DIVISOR = 3
# A block keeps the 4th power while all its nonzero elements reach this code.
_FINE_CODE = 16
# The least divisor with the 16th power, as a share of the largest code.
_LEAST_SHARE = 0.05
_NO_DERIVATIVE = (
    "quantize_state cannot be differentiated through its state, since rounding has no useful "
    "derivative. Differentiate the optimizer without it, or use evolution strategies."
)


def is_quantized(x: Any) -> bool:
    return isinstance(x, Mapping) and CODES in x


def blank(x: Array, code_type: np.dtype) -> Quantized:
    """The shapes and types in which x would be stored."""
    counts = [size // side for size, side in zip(x.shape, _block_shape(x), strict=True)]
    scales = jnp.zeros(counts, working_dtype(x.dtype))
    return {
        CODES: jnp.zeros_like(x, code_type),
        SCALES: resharded(scales, explicit_spec(x), x),
    }


def _block_shape(x: Array) -> list[int]:
    """A block that lies within a shard if any axis is split up to eight ways, or as x now is.

    So the usual meshes all store the same shapes. Only an awkward shape allows for fewer shards.
    """
    for shards in (8, 4, 2, 1):
        block: list[int] = []
        for size, axes in zip(x.shape[::-1], explicit_spec(x)[::-1], strict=True):
            piece = size // math.gcd(size, math.lcm(shards, device_count(x, axes)))
            missing = math.ceil(_BLOCK_SIZE / math.prod(block))
            block.insert(0, next((n for n in range(missing, piece) if piece % n == 0), piece))
        if _BLOCK_SIZE <= math.prod(block) <= _LARGEST_BLOCK:
            break
    return block


def decoded(stored: Quantized) -> Array:
    """The values that codes and scales stand for."""
    codes, scales = _aligned(jnp.asarray(stored[CODES]), jnp.asarray(stored[SCALES]))
    top, signed = np.iinfo(codes.dtype).max, codes.astype(scales.dtype)
    scale = _spread(scales, signed)
    steep = scale < ZERO
    share = jnp.where(steep, (signed + (top + 1)) * (1 / (2 * top + 1)), signed * (1 / top))
    size = _power(share, steep) * abs(scale)
    return sharded_like(jnp.where(share < ZERO, -size, size), stored[CODES])


def _power(share: Array, steep: Any) -> Array:
    return jnp.where(steep, (share**4) ** 4, share**4)


def _fourth_root(x: Array) -> Array:
    return jnp.sqrt(jnp.sqrt(x))


def scales_for(
    x: Array, like: Quantized, keep_nonzero: Any, are_kept: bool = False
) -> tuple[Array, Quantized]:
    """The scale of each block of x. With `are_kept`, those of `like` stay while they can.

    It also returns `like`, with scales that the same pass has read. The new ones can then overwrite
    the old, and whatever is decoded from it is computed afresh, and not kept in 32 bits.
    """
    x, old = _ready(x, like)
    blocks, within = _in_blocks(x, old.shape), tuple(range(1, 2 * x.ndim, 2))
    largest, smallest, read = _extremes(
        (abs(blocks), "max"),
        (jnp.where(blocks == ZERO, jnp.inf, blocks), "min"),
        (jnp.expand_dims(old, within) + ZERO * blocks, "max"),
        axes=within,
    )
    if are_kept:
        stays = (largest <= abs(old)) & (16 * largest > abs(old))
        largest = jnp.where(stays, abs(old), 2 * largest)
    fine = (_FINE_CODE / np.iinfo(like[CODES].dtype).max) ** 4 * largest
    scales = jnp.where(keep_nonzero & (smallest > 0) & (smallest < fine), -largest, largest)
    return fused_with(scales, read), _in_mapping_of(
        like, like[CODES], sharded_like(read, like[SCALES])
    )


def _extremes(*wanted: tuple[Array, str], axes: tuple[int, ...]) -> list[Array]:
    """Each array's "max" or "min", if that is positive, and else some negative element.

    It compares the floats' bits as integers, which CPUs do many at a time.
    """
    dtype = wanted[0][0].dtype
    limits = np.iinfo(f"int{8 * dtype.itemsize}")
    kinds = {"max": (limits.min, lax.max), "min": (limits.max, lax.min)}
    bits = ((lax.bitcast_convert_type(x, limits.dtype), *kinds[kind]) for x, kind in wanted)
    return [lax.bitcast_convert_type(x, dtype) for x in fused_reduce(*bits, axes=axes)]


def _ready(x: Array, like: Quantized) -> tuple[Array, Array]:
    x = refuse_derivatives(cast(x, like[SCALES].dtype), _NO_DERIVATIVE)
    return _aligned(sharded_like(x, like[CODES]), like[SCALES])


def encoded(
    x: Array,
    like: Quantized,
    step: Any = None,
    keep_nonzero: Any = False,
    changed: Any = None,
    scales: Any = None,
) -> Quantized:
    """x in the form of `like`.

    With a step number, each element is rounded up as often as its place between two codes says, so
    that a slow average does not stall. `keep_nonzero` suits a value that will be a divisor.
    If only some elements have `changed`, a scale stays while it can, or the others would drift.
    """
    if scales is None:
        scales, _ = scales_for(x, like, keep_nonzero, changed is not None)
    x, top = _ready(x, like)[0], np.iinfo(like[CODES].dtype).max
    threshold = 0.5 if step is None else _dither(x, step)
    threshold = threshold if changed is None else jnp.where(changed, threshold, 0.5)
    inverse = _spread(safe_divide(1, scales), x)
    ratio, steep = abs(x) * abs(inverse), keep_nonzero is not False and inverse < ZERO

    def either(if_steep: float, usually: float) -> Array:
        return jnp.where(steep, x.dtype.type(if_steep), x.dtype.type(usually))

    levels, unit = either(2 * top + 1, top), either(1 / (2 * top + 1), 1 / top)
    below = jnp.floor(levels * _fourth_root(jnp.where(steep, _fourth_root(ratio), ratio)))
    low, high = (_power(code * unit, steep) for code in (below, below + 1))
    # Rounding the coarsest codes up could make a step many times too long.
    up = (ratio > low + threshold * (high - low)) & (below >= _LEAST_DIVISOR)
    least = jnp.where(
        (x != ZERO) & keep_nonzero, either(round(_LEAST_SHARE * 2 * top), _LEAST_DIVISOR), ZERO
    )
    size = jnp.clip(below + up.astype(x.dtype), least, levels)
    codes = (jnp.where(x < ZERO, -size, size) - either(top + 1, ZERO)).astype(like[CODES].dtype)
    return _in_mapping_of(
        like, sharded_like(codes, like[CODES]), sharded_like(scales, like[SCALES])
    )


def _in_mapping_of(like: Quantized, codes: Array, scales: Array) -> Quantized:
    # Flax NNX hands a record over as a mapping of its own, which a `scan` must get back.
    return type(like)({CODES: codes, SCALES: scales})


def _aligned(x: Array, scales: Array) -> tuple[Array, Array]:
    """Both with one sharding, in which no block is split."""
    spec = explicit_spec(x)
    if any(n % device_count(x, axes) for n, axes in zip(scales.shape, spec, strict=True)):
        return gathered(x), gathered(scales)
    return x, resharded(scales, spec, x)


def _reshaped(x: Array, shape: Any, spec: Any) -> Array:
    sharding = jax.typeof(x).sharding.update(spec=jax.P(*spec)) if any(spec) else None
    return lax.reshape(x, tuple(shape), out_sharding=sharding)


def _in_blocks(x: Array, counts: tuple[int, ...]) -> Array:
    """x with each axis split in two: which block, and where in it."""
    shape = [n for size, count in zip(x.shape, counts, strict=True) for n in (count, size // count)]
    return _reshaped(x, shape, [axes for split in explicit_spec(x) for axes in (split, None)])


def _spread(scales: Array, x: Array) -> Array:
    """Each element's scale."""
    blocks = jnp.zeros_like(_in_blocks(x, scales.shape))
    each = jnp.expand_dims(scales, range(1, blocks.ndim, 2)) + blocks
    return fused_with(_reshaped(each, x.shape, explicit_spec(x)), x)


def _dither(x: Array, step: Array) -> Array:
    """Numbers in [0, 1) that are spread more evenly over steps and places than random ones."""
    phase = step.astype(jnp.uint32) * np.uint32(0x9E3779B9)  # 2³² over the golden ratio
    for axis in range(x.ndim):
        stride = np.uint32(0xC13FA9A9 ** (axis + 1) % 2**32)
        phase += lax.broadcasted_iota(jnp.uint32, x.shape, axis) * stride
    return ((phase >> 8).astype(jnp.int32).astype(x.dtype) + 0.5) * 2.0**-24


def take_rows(stored: Quantized, entries: Entries) -> Array:
    """`entries.take`, decoding only the blocks that those rows lie in."""
    bands, _, place = _bands(stored, entries)
    return entries.masked(decoded(bands)[place])


def put_rows(stored: Quantized, entries: Entries, values: Array, **rounding: Any) -> Quantized:
    """`entries.put`, encoding only those blocks."""
    bands, groups, place = _bands(stored, entries)
    old = decoded(bands)
    changed = jnp.zeros_like(old, bool).at[place].set(True)
    new = encoded(old.at[place].set(values), bands, changed=changed, **rounding)
    return _in_mapping_of(stored, *(groups[k].put(stored[k], new[k]) for k in (CODES, SCALES)))


def _bands(stored: Quantized, entries: Entries) -> tuple[Quantized, dict[str, Entries], Any]:
    """The bands of blocks that hold some entries, where they lie, and each entry's place there."""
    rows, count = entries.indices[:, 0], len(stored[SCALES])
    height = len(stored[CODES]) // count
    touched = jnp.unique(rows // height, size=min(len(rows), count + 1), fill_value=count)
    members = (touched[:, None] * height + jnp.arange(height)[None]).reshape(-1, 1)
    groups = {
        CODES: Entries(members, stored[CODES].shape),
        SCALES: Entries(touched[:, None], stored[SCALES].shape),
    }
    place = jnp.searchsorted(touched, rows // height) * height + rows % height
    return {k: groups[k].take(stored[k]) for k in stored}, groups, (place, *entries.indices.T[1:])
