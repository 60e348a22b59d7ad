"""Reductions over all the leaves of a pytree, taken in at least 32 bits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.backend.cpu import is_large, not_materialized, reread
from gradtx.backend.shards import (
    Axes,
    Span,
    add_shards,
    may_be_split,
    spanned_axes,
    spanning,
    varying,
    varying_along,
)
from gradtx.numerics import (
    abs_sq,
    cast,
    computed_if,
    safe_divide,
    safe_sqrt,
    straight_through,
    widen,
    widest_real_dtype,
    working_dtype,
)
from gradtx.numerics.reductions import local_contract, sum_of_squares
from gradtx.tree.sparse import densified, is_sparse, merged
from gradtx.tree.types import PyTree

_BATCH = 8


class ScaledNorm(NamedTuple):
    """A norm written as `value / scale`, so that it is finite for every finite tree.

    `scale` is 1 unless the squares come close to overflowing.
    """

    value: Array
    scale: Array


def vdot(tree_x: PyTree, tree_y: PyTree) -> Array:
    """The real part of the inner product of two trees."""
    xs, ys = _float_leaves(tree_x, densified), _float_leaves(tree_y, densified)
    chex.assert_trees_all_equal_shapes(xs, ys, exception_type=ValueError)
    return _vdot(xs, ys, [a | b for a, b in zip(spanned_axes(xs), spanned_axes(ys), strict=True)])


def scaled_norm(tree: PyTree) -> ScaledNorm:
    """The Euclidean norm of all leaves together, safe from overflow and underflow."""
    leaves = _float_leaves(tree, lambda sparse: merged(sparse)[1])
    return _scaled_norm(leaves, tuple(spanned_axes(leaves)))


def global_norm(updates: PyTree) -> Array:
    """The Euclidean norm of all leaves together. Its derivative at 0 is 0."""
    # A jitted function could not be pickled, as part of a `monitor` for one.
    return _global_norm(updates)


@jax.jit
def _global_norm(tree: PyTree) -> Array:
    value, scale = scaled_norm(tree)
    return value / scale


def all_finite(tree: PyTree) -> Array:
    """Whether no element is NaN or infinite."""
    # `isfinite(x).all()` would store a flag for each element, and takes three times as long.
    return jnp.isfinite(scaled_norm(lax.stop_gradient(tree)).value)


def add_leaves(terms: Sequence[Array], axes: Sequence[Axes]) -> Array:
    """The sum of terms that may each be one shard's part, with one exchange for each kind."""
    kinds = {
        kind: [x for x, its in zip(terms, axes, strict=True) if its == kind]
        for kind in dict.fromkeys(axes)
    }
    return _add_up([add_shards(_add_up(parts), kind) for kind, parts in kinds.items()])


def _float_leaves(tree: PyTree, read_sparse: Callable[[Any], Array]) -> list[Array]:
    leaves = [read_sparse(x) if is_sparse(x) else x for x in jax.tree.leaves(tree, is_sparse)]
    typed = [(x, jnp.result_type(x)) for x in leaves]
    numbers = [(x, t) for x, t in typed if jnp.issubdtype(t, jnp.number)]
    return [cast(x, t if jnp.issubdtype(t, jnp.inexact) else jnp.float32) for x, t in numbers]


def _add_up(terms: list[Array]) -> Array:
    """Sums in pairs, which loses fewer digits than a running total."""
    if len(terms) < 2:
        return terms[0] if terms else jnp.zeros((), jnp.float32)
    return _add_up(terms[::2]) + _add_up(terms[1::2])


def _vdot(xs: list[Array], ys: list[Array], axes: Sequence[Axes]) -> Array:
    batches = _batches(xs, axes)
    terms = [
        _complex_squares(xs[b[0]])
        if xs is ys and len(b) == 1 and jnp.iscomplexobj(xs[b[0]])
        else _batch_vdot([xs[i] for i in b], [ys[i] for i in b])
        for b in batches
    ]
    return add_leaves(terms, [axes[b[0]] for b in batches])


def _batches(leaves: list[Array], axes: Sequence[Axes]) -> list[list[int]]:
    """Positions of leaves to reduce together, since a small leaf is not worth a kernel."""
    groups: dict[Any, list[int]] = {}
    for i, leaf in enumerate(leaves):
        kind = jax.typeof(leaf)
        # On Auto axes, leaves of one type may be sharded differently.
        alone = is_large(leaf) or kind.sharding.mesh.auto_axes
        groups.setdefault(i if alone else (kind, axes[i]), []).append(i)
    return [
        group[n : n + _BATCH] for group in groups.values() for n in range(0, len(group), _BATCH)
    ]


@jax.jit
def _batch_vdot(xs: list[Array], ys: list[Array]) -> Array:
    # Reread, or XLA would store the squares to share them with a second moment.
    return _contract(*([widen(reread(x)) for x in side] for side in (xs, ys)))


@jax.jit
def _complex_squares(x: Array) -> Array:
    # A contraction would store the real and the imaginary parts.
    x = reread(x)
    with not_materialized([x]), spanning(Span()):
        return sum_of_squares(x)


def _contract(xs: list[Array], ys: list[Array]) -> Array:
    if jnp.iscomplexobj(xs[0]):
        real = _contract([x.real for x in xs], [y.real for y in ys])
        return real + _contract([x.imag for x in xs], [y.imag for y in ys])
    if len(xs) > 1:
        return _add_up([x * y for x, y in zip(xs, ys, strict=True)]).sum()
    (x,), (y,) = xs, ys
    return local_contract(x, y)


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
    squares = _add_up([jnp.where(x == 0, 0, abs_sq(_times(x, scale))) for x in xs])
    zero = np.zeros((), squares.dtype)
    operands = squares, jnp.zeros_like(squares)
    total, lost = lax.reduce(operands, (zero, zero), compensated_add, range(squares.ndim))
    return total + lost


def _safe_scale(squares: Array, leaves: list[Array]) -> Array:
    """1, or a power of two that brings the leaves to where their squares keep their digits."""
    narrowest = min(jnp.finfo(working_dtype(x.dtype)).maxexp for x in leaves)
    big, one = 2.0 ** (narrowest * 3 // 4), jnp.ones_like(squares)
    too_large, too_small = squares > big * 2.0**16, squares < 2.0**16 / big
    return jnp.where(too_large, one / big, jnp.where(too_small, one * big, one))


@jax.jit(static_argnums=1, inline=True)
def _squares_on_one_device(leaves: list[Array], axes: Sequence[Axes]) -> tuple[Array, Array]:
    squares = _vdot(leaves, leaves, axes)
    scale = _safe_scale(squares, leaves)

    def recount() -> Array:
        batches = [[leaves[i] for i in batch] for batch in _batches(leaves, axes)]
        return _add_up([_rescaled_sum_of_squares(xs, scale) for xs in lax.stop_gradient(batches)])

    return computed_if(scale != 1, recount, squares), scale


@jax.jit(static_argnums=1, inline=True)
def _squares_across_devices(leaves: list[Array], axes: Sequence[Axes]) -> tuple[Array, Array]:
    """A loop that seldom counts twice. A second count of its own would add exchanges."""

    def count(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scale = loop[2]
        scaled = [_times(x, scale) for x in leaves]
        squares = _vdot(scaled, scaled, axes)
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
    measure = _squares_across_devices if is_spread else _squares_on_one_device
    # No stop_gradient: the gradient of a `scan` forgets the rule below, and differentiates this.
    squares, scale = measure(leaves, axes)
    return ScaledNorm(safe_sqrt(squares) / jnp.maximum(scale, 1), jnp.minimum(scale, 1))


@_scaled_norm.defjvp
def _scaled_norm_jvp(
    axes: tuple[Axes, ...], primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> Any:
    value, scale = _scaled_norm(lax.stop_gradient(*primals), axes)

    def by_plain_operations(leaves: list[Array]) -> ScaledNorm:
        unit = [_times(_times(x, scale), safe_divide(1.0, value)) for x in leaves]
        length = safe_sqrt(_vdot(unit, unit, axes))
        return ScaledNorm(straight_through(value, value * length), scale)

    return jax.jvp(by_plain_operations, primals, tangents)
