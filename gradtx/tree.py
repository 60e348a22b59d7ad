"""Reductions over all the leaves of a pytree, taken in at least 32 bits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.numerics import abs_sq, safe_divide, working_dtype

PyTree = Any


class ScaledNorm(NamedTuple):
    """A norm written as `value / scale`, so that it is finite for every finite tree.

    `scale` is 1 unless the squares come close to overflowing.
    """

    value: Array
    scale: Array


def vdot(left: PyTree, right: PyTree) -> Array:
    """The real part of the inner product of two trees."""
    pairs = zip(_float_leaves(left), _float_leaves(right), strict=True)
    return _add_up([_leaf_vdot(x, y) for x, y in pairs])


def scaled_norm(tree: PyTree) -> ScaledNorm:
    """The Euclidean norm of all leaves together, safe from overflow and underflow."""
    return _scaled_norm(_float_leaves(tree))


@jax.jit
def global_norm(tree: PyTree) -> Array:
    """The Euclidean norm of all floating-point leaves together. Its derivative at 0 is 0."""
    value, scale = scaled_norm(tree)
    return value / scale


def all_finite(tree: PyTree) -> Array:
    """Whether no element is NaN or infinite."""
    # `isfinite(x).all()` would store a flag for each element, and takes three times as long.
    return jnp.isfinite(scaled_norm(lax.stop_gradient(tree)).value)


def _float_leaves(tree: PyTree) -> list[Array]:
    typed = [(x, jnp.result_type(x)) for x in jax.tree.leaves(tree)]
    return [jnp.asarray(x, working_dtype(t)) for x, t in typed if jnp.issubdtype(t, jnp.inexact)]


def _add_up(terms: list[Array]) -> Array:
    """Sums in pairs, which loses fewer digits than a running total."""
    if len(terms) < 2:
        return terms[0] if terms else jnp.zeros((), jnp.float32)
    return _add_up(terms[::2]) + _add_up(terms[1::2])


@jax.jit
def _leaf_vdot(x: Array, y: Array) -> Array:
    if jnp.iscomplexobj(x):
        return _leaf_vdot(x.real, y.real) + _leaf_vdot(x.imag, y.imag)
    # A contraction stores no products, and taking all axes at once gathers no shards.
    axes = tuple(range(x.ndim))
    sharding = jax.typeof(x).sharding
    whole = sharding.update(spec=jax.P()) if any(sharding.spec) else None
    return lax.dot_general(x, y, ((axes, axes), ((), ())), "highest", out_sharding=whole)


@jax.jit
def _rescaled_sum_of_squares(x: Array, scale: Array) -> Array:
    """Σ|scale·x|². XLA fuses a reduction with two results, so this one stores no squares."""

    def compensated_add(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        total = a[0] + b[0]
        lost = (jnp.maximum(a[0], b[0]) - total) + jnp.minimum(a[0], b[0])
        return total, a[1] + b[1] + lost

    squares = abs_sq(x * scale)
    zero = np.zeros((), squares.dtype)
    operands = squares, jnp.zeros_like(squares)
    total, lost = lax.reduce(operands, (zero, zero), compensated_add, range(x.ndim))
    return total + lost


@jax.custom_jvp
def _scaled_norm(leaves: list[Array]) -> ScaledNorm:
    squares = _add_up([_leaf_vdot(x, x) for x in leaves])
    if not leaves:
        return ScaledNorm(squares, squares + 1)
    narrowest = min(jnp.finfo(x.dtype).maxexp for x in leaves)
    big = 2.0 ** (narrowest * 3 // 4)
    too_large, too_small = squares > big * 2.0**16, squares < 2.0**16 / big
    one = jnp.ones_like(squares)
    scale = jnp.where(too_large, one / big, jnp.where(too_small, one * big, one))

    def recount(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        pending, _ = carry
        # Depending on the carry keeps XLA from hoisting the work out of the loop.
        factor = jnp.where(pending, scale, 0)
        return ~pending, _add_up([_rescaled_sum_of_squares(x, factor) for x in leaves])

    # A loop of at most one turn: unlike a `cond`, it is skipped under `vmap` too.
    _, squares = lax.while_loop(lambda c: c[0], recount, (too_large | too_small, squares))
    return ScaledNorm(jnp.sqrt(squares) / jnp.maximum(scale, 1), jnp.minimum(scale, 1))


@_scaled_norm.defjvp
def _scaled_norm_jvp(primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> Any:
    norm = _scaled_norm(*primals)
    inverse = safe_divide(1.0, norm.value)
    unit = [(x * norm.scale) * inverse for x in primals[0]]
    slope = vdot(unit, [t.astype(u.dtype) for t, u in zip(tangents[0], unit, strict=True)])
    return norm, ScaledNorm(slope * norm.scale, jnp.zeros_like(norm.scale))
