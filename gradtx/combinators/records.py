"""What a user's function returns, kept in a state whose form must never change."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core.context import Context
from gradtx.core.trees.layout import Leaves
from gradtx.numerics import cast
from gradtx.pytrees import PyTree


def in_stored_form(new: PyTree, old: PyTree, what: str, grads: Leaves, ctx: Context) -> PyTree:
    """`new`, with old values where a missing gradient left gaps, which would break a `lax.scan`."""
    trainable = range(len(ctx.plan.layout.leaves)) if ctx.params is None else ctx.params
    if not (absent := [i for i in trainable if i not in ctx.inputs and i not in grads]):
        return new
    try:
        return _filled_in(new, old)
    except ValueError:
        raise ctx.plan.error(
            f"{ctx.plan.layout.describe(absent[0])} has no gradient, and {what} then changes its "
            "shape. Keep one value for each leaf with jax.tree.map or in a dict, or pass zeros for "
            "that gradient."
        ) from None


def _filled_in(new: PyTree, old: PyTree) -> PyTree:
    """`old`, with the values that `new` has. Unlike a dict's keys, a list's places could shift."""
    if new is None or old is None:
        return old
    news, olds = _children(new), _children(old)
    if list(news) == list(olds) == [""] and jnp.shape(new) == jnp.shape(old):
        return cast(new, jnp.result_type(old))
    keys_fit = (
        news.keys() <= olds.keys() if isinstance(new, Mapping) else news.keys() == olds.keys()
    )
    if "" in olds or not keys_fit:
        raise ValueError("It has another form.")
    treedef: Any = jax.tree.structure(old, lambda x: x is not old)
    return treedef.unflatten(_filled_in(news.get(key), x) for key, x in olds.items())


def _children(tree: PyTree) -> dict[str, PyTree]:
    """By name, since a restored state has other containers. An array is its own child, ""."""
    nodes = jax.tree.leaves_with_path(tree, lambda x: x is not tree)
    return {jax.tree_util.keystr(key, simple=True): node for key, node in nodes}
