"""Leafwise arithmetic on pytrees. A leaf that is `None` in the first tree stays `None`.

A sparse gradient stands for its dense array. Sums and multiples of sparse gradients stay sparse.
"""

import builtins
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import BCOO
from jax.typing import ArrayLike, DTypeLike

from gradtx.numerics import abs_sq, total_weight, widen
from gradtx.tree.norms import global_norm
from gradtx.tree.sparse import Entries, SparseRows, concatenated, is_sparse, map_values, merged
from gradtx.tree.types import PyTree, flatten


def _map(function: Callable[..., Any], *trees: PyTree, sparse: bool = False) -> PyTree:
    """Unless `function` takes `sparse` leaves, it gets them as dense arrays."""

    def apply(*leaves: Any) -> Any:
        if leaves[0] is None:
            return None
        return function(*(leaves if sparse else _dense(*leaves)))

    return jax.tree.map(apply, *trees, is_leaf=lambda x: x is None or is_sparse(x))


def _dense(*leaves: Any) -> Sequence[Any]:
    """Leaves of one shape as arrays. A sparse one may take its shape from the others."""
    if not any(map(is_sparse, leaves)):
        return leaves
    shape = next((x.shape for x in leaves if getattr(x, "shape", None)), None)
    return [Entries.dense(*merged(x, shape)) if is_sparse(x) else x for x in leaves]


def _leaves(tree: PyTree) -> list[Any]:
    return jax.tree.leaves(_map(lambda x: x, tree))


def _map_linear(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    return _map(
        lambda x: map_values(function, x) if is_sparse(x) else function(x), tree, sparse=True
    )


def _plus(x: Any, y: Any) -> Any:
    if isinstance(x, SparseRows) and isinstance(y, SparseRows):
        return concatenated(x, y)
    return x + y if type(x) is type(y) is BCOO else operator.add(*_dense(x, y))


def add(tree_x: PyTree, tree_y: PyTree, *other_trees: PyTree) -> PyTree:
    """x + y + …"""
    trees = tree_x, tree_y, *other_trees
    return _map(lambda *leaves: functools.reduce(_plus, leaves), *trees, sparse=True)


def sub(tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """x − y."""

    def minus(x: Any, y: Any) -> Any:
        return _plus(x, _map_linear(operator.neg, y)) if is_sparse(x) or is_sparse(y) else x - y

    return _map(minus, tree_x, tree_y, sparse=True)


def mul(tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """x·y."""
    return _map(operator.mul, tree_x, tree_y)


def div(tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """x/y."""
    return _map(operator.truediv, tree_x, tree_y)


def scale(scalar: ArrayLike, tree: PyTree) -> PyTree:
    """scalar·x."""
    return _map_linear(lambda x: scalar * x, tree)


def add_scale(tree_x: PyTree, scalar: ArrayLike, tree_y: PyTree) -> PyTree:
    """x + scalar·y."""
    return _map(lambda x, y: _plus(x, scale(scalar, y)), tree_x, tree_y, sparse=True)


def conj(tree: PyTree) -> PyTree:
    """The complex conjugate."""
    return _map_linear(jnp.conj, tree)


def real(tree: PyTree) -> PyTree:
    """The real part."""
    return _map_linear(jnp.real, tree)


def clip(tree: PyTree, min_value: Any = None, max_value: Any = None) -> PyTree:
    """Each element, brought within the bounds."""
    return _map(lambda x: jnp.clip(x, min_value, max_value), tree)


def where(condition: ArrayLike, tree_x: PyTree, tree_y: PyTree) -> PyTree:
    """x if `condition`, and else y."""
    return _map(functools.partial(jnp.where, condition), tree_x, tree_y)


def cast(tree: PyTree, dtype: DTypeLike | None) -> PyTree:
    """Each leaf in `dtype`, if that is not `None`."""
    return tree if dtype is None else _map_linear(lambda x: jnp.asarray(x).astype(dtype), tree)


def cast_like(tree: PyTree, other_tree: PyTree) -> PyTree:
    """Each leaf in the type of the other tree's."""
    return _map(lambda x, y: jnp.asarray(x).astype(jnp.result_type(y)), tree, other_tree)


def full_like(tree: PyTree, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> PyTree:
    """A tree of the same shapes that holds one value."""
    return _map(lambda x: jnp.full_like(x, fill_value, dtype), tree)


def zeros_like(tree: PyTree, dtype: DTypeLike | None = None) -> PyTree:
    """A tree of the same shapes that holds zeros."""
    return full_like(tree, 0, dtype)


def ones_like(tree: PyTree, dtype: DTypeLike | None = None) -> PyTree:
    """A tree of the same shapes that holds ones."""
    return full_like(tree, 1, dtype)


def split_key_like(rng_key: Array, target_tree: PyTree) -> PyTree:
    """A PRNG key for each leaf."""
    leaves, treedef = flatten(target_tree, is_sparse)
    return treedef.unflatten(jax.random.split(rng_key, len(leaves)))


def random_like(
    rng_key: Array,
    target_tree: PyTree,
    sampler: Callable[..., Array] = jax.random.normal,
    dtype: DTypeLike | None = None,
) -> PyTree:
    """A tree of the same shapes, drawn by `sampler(key, shape, dtype)`."""
    keys = split_key_like(rng_key, target_tree)
    return _map(
        lambda x, k: sampler(k, jnp.shape(x), dtype or jnp.result_type(x)), target_tree, keys
    )


def size(tree: PyTree) -> int:
    """The number of elements."""
    return builtins.sum(map(jnp.size, _leaves(tree)))


def sum(tree: PyTree, associative_reduction: bool = False) -> Array:
    """The sum of all elements. That of floats has at least 32 bits."""
    leaves = [merged(x)[1] if is_sparse(x) else jnp.asarray(x) for x in flatten(tree, is_sparse)[0]]
    sums = [(widen(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x).sum() for x in leaves]
    if associative_reduction:
        return jnp.asarray(jax.tree.reduce_associative(operator.add, sums, identity=0))
    return jnp.asarray(builtins.sum(sums))


def max(tree: PyTree) -> Array:
    """The largest element, or −∞ if there is none."""
    return _extreme(jnp.max, tree, -jnp.inf)


def min(tree: PyTree) -> Array:
    """The smallest element, or ∞ if there is none."""
    return _extreme(jnp.min, tree, jnp.inf)


def _extreme(pick: Callable[[Any], Array], tree: PyTree, empty: float) -> Array:
    return pick(jnp.array([pick(x) for x in _leaves(tree) if jnp.size(x)] or [empty]))


def norm(tree: PyTree, ord: Any = None, squared: bool = False) -> Array:
    """The norm of all leaves together, of order 2 (the default), 1 or infinity."""
    if ord in (None, 2):
        return (
            sum(_map(lambda x: abs_sq(widen(jnp.asarray(x))), tree))
            if squared
            else global_norm(tree)
        )
    if ord not in (1, jnp.inf, "inf", "infinity"):
        raise ValueError(f"norm: ord must be 1, 2 or infinity, got {ord!r}.")
    value = (sum if ord == 1 else max)(_map(abs, tree))
    return value**2 if squared else value


def allclose(
    a: PyTree, b: PyTree, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `jnp.allclose` holds for every leaf."""
    close = _map(lambda x, y: jnp.allclose(x, y, rtol, atol, equal_nan), a, b)
    return jnp.array(jax.tree.leaves(close)).all()


def update_moment(updates: PyTree, moments: PyTree, decay: ArrayLike, order: int) -> PyTree:
    """decay·m + (1 − decay)·g^order."""
    return _map(lambda g, m: decay * m + (1 - decay) * g**order, updates, moments)


def update_moment_per_elem_norm(
    updates: PyTree, moments: PyTree, decay: ArrayLike, order: int
) -> PyTree:
    """`update_moment`, with |g| in the place of a complex g."""
    sizes = _map(lambda g: abs(g) if jnp.iscomplexobj(g) else g, updates)
    return update_moment(sizes, moments, decay, order)


def update_infinity_moment(
    updates: PyTree, moments: PyTree, decay: ArrayLike, eps: ArrayLike
) -> PyTree:
    """max(decay·m, |g| + ε)."""
    return _map(lambda g, m: jnp.maximum(decay * m, abs(g) + eps), updates, moments)


def bias_correction(moment: PyTree, decay: ArrayLike, count: ArrayLike) -> PyTree:
    """m/(1 − decay^count)."""
    weight = total_weight(jnp.asarray(1 - decay, float), jnp.asarray(count))
    return _map(lambda m: (m / weight).astype(jnp.result_type(m, 1.0)), moment)


def incremental_update(new_tensors: PyTree, old_tensors: PyTree, step_size: ArrayLike) -> PyTree:
    """step_size·new + (1 − step_size)·old: one step of a moving average of params.

    `average_params` keeps such an average in the optimizer's state, in at least 32 bits.
    """
    return _map(lambda new, old: step_size * new + (1 - step_size) * old, new_tensors, old_tensors)


def periodic_update(
    new_tensors: PyTree, old_tensors: PyTree, steps: ArrayLike, update_period: ArrayLike
) -> PyTree:
    """The new tree if `steps` is a multiple of `update_period`, and else the old one."""
    return where(jnp.mod(steps, update_period) == 0, new_tensors, old_tensors)
