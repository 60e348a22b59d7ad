"""The Euclidean norm of a whole tree, safe from overflow and underflow."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.backend.shards import (
    Axes,
    explicit_spec,
    may_be_split,
    on_local_shards,
    spanned_axes,
    varying,
    varying_along,
)
from gradtx.numerics import (
    abs_sq,
    computed_if,
    safe_divide,
    safe_sqrt,
    straight_through,
    widen,
    widest_real_dtype,
    working_dtype,
)
from gradtx.pytrees.reductions import add_leaves, add_up, batches, float_leaves, inner_product
from gradtx.pytrees.sparse import merged
from gradtx.pytrees.types import PyTree

# XLA fuses no longer concatenation into a reduction.
_MOST_CONCATENATED = 48


class ScaledNorm(NamedTuple):
    """A norm written as `value / scale`, so that it is finite for every finite tree.

    `scale` is 1 unless the squares come close to overflowing.
    """

    value: Array
    scale: Array


def scaled_norm(tree: PyTree) -> ScaledNorm:
    """The Euclidean norm of all leaves together, safe from overflow and underflow."""
    leaves = float_leaves(tree, lambda sparse: merged(sparse)[1])
    return _scaled_norm(leaves, tuple(spanned_axes(leaves)))


def global_norm(updates: PyTree) -> Array:
    """Returns the Euclidean norm of all leaves together.

    It is right even where the squares overflow, and its derivative at 0 is 0.

    Args:
        updates: A pytree, such as the gradients.

    Examples:
        >>> float(gradtx.global_norm({"a": 3.0, "b": jnp.array([0.0, 4.0])}))
        5.0
    """
    # A jitted function could not be pickled, as part of a `monitor` for one.
    return _global_norm(updates)


@jax.jit
def _global_norm(tree: PyTree) -> Array:
    value, scale = scaled_norm(tree)
    return value / scale


def all_finite(tree: PyTree) -> Array:
    """Returns whether no element is NaN or infinite."""
    # `isfinite(x).all()` would store a flag for each element, and takes three times as long.
    return jnp.isfinite(scaled_norm(lax.stop_gradient(tree)).value)


@jax.jit
def _times(x: Array, factor: Array) -> Array:
    return widen(x) * factor.astype(working_dtype(x.dtype))


@jax.jit
def _rescaled_sum_of_squares(xs: list[Array], scale: Array) -> Array:
    """Σ|scale·x|². XLA fuses a reduction with two results, so this one stores no squares."""

    def compensated_add(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        total = a[0] + b[0]
        lost = (jnp.maximum(a[0], b[0]) - total) + jnp.minimum(a[0], b[0])
        return total, a[1] + b[1] + lost

    # For constant zeros XLA may square the scale first, which gives 0·∞.
    squares = add_up([jnp.where(x == 0, 0, abs_sq(_times(x, scale))) for x in xs])
    zero = np.zeros((), squares.dtype)
    operands = squares, jnp.zeros_like(squares)
    total, lost = lax.reduce(operands, (zero, zero), compensated_add, range(squares.ndim))
    return total + lost


def _large_scale(leaves: list[Array]) -> float:
    return 2.0 ** (min(jnp.finfo(working_dtype(x.dtype)).maxexp for x in leaves) * 3 // 4)


def _safe_scale(squares: Array, leaves: list[Array]) -> Array:
    """1, or a power of two that brings the leaves to where their squares keep their digits."""
    big, one = _large_scale(leaves), jnp.ones_like(squares)
    too_large, too_small = squares > big * 2.0**16, squares < 2.0**16 / big
    return jnp.where(too_large, one / big, jnp.where(too_small, one * big, one))


def _squares_at_every_scale(leaves: list[Array], axes: Sequence[Axes]) -> tuple[Array, Array]:
    """All three sums in one pass, as in Blue's algorithm, so that no conditional is needed."""
    if any(any(explicit_spec(x)) for x in leaves):
        return on_local_shards(_squares_at_every_scale, leaves, axes)
    big, dtype = _large_scale(leaves), widest_real_dtype(leaves)
    # XLA would square a constant scale first, which overflows.
    scales = lax.optimization_barrier([dtype.type(big), dtype.type(1 / big)])
    whole: dict[Any, list[Array]] = {}
    terms: list[tuple[Axes, Sequence[Array]]] = []
    for x, its in zip(leaves, axes, strict=True):
        if may_be_split(x):
            # Ravelling would gather it, and only a plain sum becomes an all-reduce.
            terms.append((its, _sums_of_one(x, scales)))
        else:
            whole.setdefault((its, varying(x), x.dtype), []).append(x)
    for (its, *_), xs in whole.items():
        for n in range(0, len(xs), _MOST_CONCATENATED):
            terms.append((its, _sums_of_many(xs[n : n + _MOST_CONCATENATED], scales)))
    kinds, sums = zip(*terms, strict=True)
    plain, up, down = (add_leaves(each, kinds) for each in zip(*sums, strict=True))
    scale = _safe_scale(plain, leaves)
    return jnp.where(scale == 1, plain, jnp.where(scale > 1, up, down)), scale


def _three_squares(x: Array, scales: list[Array]) -> list[Array]:
    plain = abs_sq(widen(x))
    # Without an operation between the products, XLA squares the scale first if x is a constant.
    sizes = (jnp.minimum(abs(_times(x, scale)), jnp.finfo(plain.dtype).max) for scale in scales)
    # JAX cannot differentiate a joint reduction if some operands have no derivative at all.
    constants = [jnp.where(False, plain, lax.stop_gradient(y * y)) for y in sizes]
    return [y.astype(scales[0].dtype) for y in (plain, *constants)]


@jax.jit
def _sums_of_one(x: Array, scales: list[Array]) -> list[Array]:
    return [squares.sum() for squares in _three_squares(x, scales)]


@jax.jit
def _sums_of_many(xs: list[Array], scales: list[Array]) -> Sequence[Array]:
    """XLA for GPUs fuses a concatenation into its reduction, so many leaves share a kernel."""

    def together() -> list[Array]:
        joined = lax.concatenate([lax.reshape(x, (x.size,)) for x in xs], 0)
        # One joint reduction compiles in a third of the time of three.
        squares, zeros = _three_squares(joined, scales), [np.zeros((), scales[0].dtype)] * 3
        return lax.reduce(squares, zeros, lambda a, b: list(map(lax.add, a, b)), [0])

    def apart() -> list[Array]:
        return list(jnp.array([_sums_of_one(x, scales) for x in xs]).sum(0))

    return lax.platform_dependent(cuda=together, default=apart)


@jax.jit(static_argnums=1, inline=True)
def _squares_on_one_device(leaves: list[Array], axes: Sequence[Axes]) -> tuple[Array, Array]:
    squares = inner_product(leaves, leaves, axes)
    scale = _safe_scale(squares, leaves)

    def recount() -> Array:
        groups = [[leaves[i] for i in batch] for batch in batches(leaves, axes)]
        return add_up([_rescaled_sum_of_squares(xs, scale) for xs in lax.stop_gradient(groups)])

    return computed_if(scale != 1, recount, squares), scale


@jax.jit(static_argnums=1, inline=True)
def _squares_across_devices(leaves: list[Array], axes: Sequence[Axes]) -> tuple[Array, Array]:
    """A loop that seldom counts twice. A second count of its own would add exchanges."""

    def count(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scale = loop[2]
        scaled = [_times(x, scale) for x in leaves]
        squares = inner_product(scaled, scaled, axes)
        return squares, scale, jnp.where(scale == 1, _safe_scale(squares, leaves), scale)

    zero = jnp.zeros((), widest_real_dtype(leaves))
    zero = varying_along(
        zero, frozenset().union(*(varying(x) - its for x, its in zip(leaves, axes, strict=True)))
    )

    def if_due(loop: tuple[Array, Array, Array], _: None) -> tuple[Any, None]:
        return computed_if(loop[1] != loop[2], lambda: count(loop), loop), None

    return lax.scan(if_due, (zero, zero, zero + 1), length=2)[0][:2]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _scaled_norm(leaves: list[Array], axes: tuple[Axes, ...]) -> ScaledNorm:
    if not leaves:
        return ScaledNorm(jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32))
    is_spread = any(axes) or any(map(may_be_split, leaves))
    # On a CPU the extra sums would cost more than a conditional that seldom needs them.
    on_demand = _squares_across_devices if is_spread else _squares_on_one_device
    # No stop_gradient: the gradient of a `scan` forgets the rule below, and differentiates this.
    squares, scale = lax.platform_dependent(
        cpu=lambda: on_demand(leaves, axes), default=lambda: _squares_at_every_scale(leaves, axes)
    )
    return ScaledNorm(safe_sqrt(squares) / jnp.maximum(scale, 1), jnp.minimum(scale, 1))


@_scaled_norm.defjvp
def _scaled_norm_jvp(
    axes: tuple[Axes, ...], primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> Any:
    value, scale = _scaled_norm(lax.stop_gradient(*primals), axes)

    def by_plain_operations(leaves: list[Array]) -> ScaledNorm:
        unit = [_times(_times(x, scale), safe_divide(1.0, value)) for x in leaves]
        length = safe_sqrt(inner_product(unit, unit, axes))
        return ScaledNorm(straight_through(value, value * length), scale)

    return jax.jvp(by_plain_operations, primals, tangents)
