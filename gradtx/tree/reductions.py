"""Reductions over all the leaves of a pytree, taken in at least 32 bits."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.numerics import (
    abs_sq,
    cast,
    computed_if,
    contract,
    reread,
    safe_divide,
    safe_sqrt,
    straight_through,
    widen,
    working_dtype,
)

PyTree = Any

_SMALL_LEAF = 16_384
_BATCH_LENGTH = 32


class ScaledNorm(NamedTuple):
    """A norm written as `value / scale`, so that it is finite for every finite tree.

    `scale` is 1 unless the squares come close to overflowing.
    """

    value: Array
    scale: Array


def flatten(tree: PyTree, is_leaf: Any = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose second result has a type that mypy cannot read."""
    return jax.tree.flatten(tree, is_leaf)


def vdot(tree_x: PyTree, tree_y: PyTree) -> Array:
    """The real part of the inner product of two trees."""
    xs, ys = _float_leaves(tree_x), _float_leaves(tree_y)
    chex.assert_trees_all_equal_shapes(xs, ys, exception_type=ValueError)
    return _add_up([_batch_vdot([xs[i] for i in b], [ys[i] for i in b]) for b in _batches(xs)])


def scaled_norm(tree: PyTree) -> ScaledNorm:
    """The Euclidean norm of all leaves together, safe from overflow and underflow."""
    return _scaled_norm(_float_leaves(tree))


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


def _float_leaves(tree: PyTree) -> list[Array]:
    typed = [(x, jnp.result_type(x)) for x in jax.tree.leaves(tree)]
    numbers = [(x, t) for x, t in typed if jnp.issubdtype(t, jnp.number)]
    return [cast(x, t if jnp.issubdtype(t, jnp.inexact) else jnp.float32) for x, t in numbers]


def _add_up(terms: list[Array]) -> Array:
    """Sums in pairs, which loses fewer digits than a running total."""
    if len(terms) < 2:
        return terms[0] if terms else jnp.zeros((), jnp.float32)
    return _add_up(terms[::2]) + _add_up(terms[1::2])


def _batches(leaves: list[Array]) -> list[list[int]]:
    """Positions of leaves to reduce together, since a small leaf is not worth a kernel."""
    groups: dict[Any, list[int]] = {}
    for i, leaf in enumerate(leaves):
        kind = jax.typeof(leaf)
        # On Auto axes, leaves of one type may be sharded differently.
        alone = leaf.size > _SMALL_LEAF or kind.sharding.mesh.auto_axes
        groups.setdefault(i if alone else kind, []).append(i)
    n = _BATCH_LENGTH
    return [group[k : k + n] for group in groups.values() for k in range(0, len(group), n)]


@jax.jit
def _batch_vdot(xs: list[Array], ys: list[Array]) -> Array:
    # Reread, or XLA would store the squares to share them with a second moment.
    return _contract(*([widen(reread(x)) for x in side] for side in (xs, ys)))


def _contract(xs: list[Array], ys: list[Array]) -> Array:
    if jnp.iscomplexobj(xs[0]):
        real = _contract([x.real for x in xs], [y.real for y in ys])
        return real + _contract([x.imag for x in xs], [y.imag for y in ys])
    if len(xs) > 1:
        return _add_up([x * y for x, y in zip(xs, ys, strict=True)]).sum()
    (x,), (y,) = xs, ys
    return contract(x, y)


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


@jax.custom_jvp
def _scaled_norm(leaves: list[Array]) -> ScaledNorm:
    batches = [[leaves[i] for i in batch] for batch in _batches(leaves)]
    squares = _add_up([_batch_vdot(xs, xs) for xs in batches])
    if not leaves:
        return ScaledNorm(squares, squares + 1)
    narrowest = min(jnp.finfo(working_dtype(x.dtype)).maxexp for x in leaves)
    big = 2.0 ** (narrowest * 3 // 4)
    too_large, too_small = squares > big * 2.0**16, squares < 2.0**16 / big
    one = jnp.ones_like(squares)
    scale = jnp.where(too_large, one / big, jnp.where(too_small, one * big, one))

    def recount() -> Array:
        return _add_up([_rescaled_sum_of_squares(xs, scale) for xs in lax.stop_gradient(batches)])

    unsafe = too_large | too_small
    squares = computed_if(unsafe, recount, squares)
    return ScaledNorm(safe_sqrt(squares) / jnp.maximum(scale, 1), jnp.minimum(scale, 1))


@_scaled_norm.defjvp
def _scaled_norm_jvp(primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> Any:
    value, scale = _scaled_norm(lax.stop_gradient(*primals))

    def by_plain_operations(leaves: list[Array]) -> ScaledNorm:
        unit = [_times(_times(x, scale), safe_divide(1.0, value)) for x in leaves]
        return ScaledNorm(straight_through(value, value * safe_sqrt(vdot(unit, unit))), scale)

    return jax.jvp(by_plain_operations, primals, tangents)
