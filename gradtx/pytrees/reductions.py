"""Sums over all the leaves of a pytree, taken in at least 32 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.backend.cpu import is_large, not_materialized, reread
from gradtx.backend.shards import Axes, Span, add_shards, spanned_axes, spanning
from gradtx.numerics import cast, widen
from gradtx.numerics.reductions import local_contract, sum_of_squares
from gradtx.pytrees.sparse import densified, is_sparse
from gradtx.pytrees.types import PyTree

_BATCH = 8


def vdot(tree_x: PyTree, tree_y: PyTree) -> Array:
    """Returns the real part of the inner product of two trees, in at least 32 bits."""
    xs, ys = float_leaves(tree_x, densified), float_leaves(tree_y, densified)
    if (shapes := [x.shape for x in xs]) != (others := [y.shape for y in ys]):
        raise ValueError(f"vdot: the trees' leaves have different shapes, {shapes} and {others}.")
    return inner_product(
        xs, ys, [a | b for a, b in zip(spanned_axes(xs), spanned_axes(ys), strict=True)]
    )


def add_leaves(terms: Sequence[Array], axes: Sequence[Axes]) -> Array:
    """The sum of terms that may each be one shard's part, with one exchange for each kind."""
    kinds = {
        kind: [x for x, its in zip(terms, axes, strict=True) if its == kind]
        for kind in dict.fromkeys(axes)
    }
    return add_up([add_shards(add_up(parts), kind) for kind, parts in kinds.items()])


def float_leaves(tree: PyTree, read_sparse: Callable[[Any], Array]) -> list[Array]:
    leaves = [read_sparse(x) if is_sparse(x) else x for x in jax.tree.leaves(tree, is_sparse)]
    typed = [(x, jnp.result_type(x)) for x in leaves]
    numbers = [(x, t) for x, t in typed if jnp.issubdtype(t, jnp.number)]
    return [cast(x, t if jnp.issubdtype(t, jnp.inexact) else jnp.float32) for x, t in numbers]


def add_up(terms: list[Array]) -> Array:
    """Sums in pairs, which loses fewer digits than a running total."""
    if len(terms) < 2:
        return terms[0] if terms else jnp.zeros((), jnp.float32)
    return add_up(terms[::2]) + add_up(terms[1::2])


def inner_product(xs: list[Array], ys: list[Array], axes: Sequence[Axes]) -> Array:
    groups = batches(xs, axes)
    terms = [
        _complex_squares(xs[b[0]])
        if xs is ys and len(b) == 1 and jnp.iscomplexobj(xs[b[0]])
        else _batch_vdot([xs[i] for i in b], [ys[i] for i in b])
        for b in groups
    ]
    return add_leaves(terms, [axes[b[0]] for b in groups])


def batches(leaves: list[Array], axes: Sequence[Axes]) -> list[list[int]]:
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
        return add_up([x * y for x, y in zip(xs, ys, strict=True)]).sum()
    (x,), (y,) = xs, ys
    return local_contract(x, y)
