"""optax's protocol for `lookahead`, in which the params are a pair but the gradient is not."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from gradtx.core.layout import Layout, View
from gradtx.core.rounding import unrounded_value
from gradtx.core.state import State, find
from gradtx.core.storage import unpadded
from gradtx.numerics import is_narrow
from gradtx.tree import PyTree


class LookaheadParams(NamedTuple):
    """The params that are trained, and the slow ones that are used for evaluation."""

    fast: PyTree
    slow: PyTree

    @classmethod
    def init_synced(cls, params: PyTree) -> Self:
        """Two copies of the params, so that both can be donated."""
        return cls(params, jax.tree.map(lambda x: x.copy() if hasattr(x, "copy") else x, params))


def is_pair(tree: PyTree) -> bool:
    return getattr(type(tree), "_fields", None) == LookaheadParams._fields


def paired_update(
    update: Callable[..., Any], grads: PyTree, state: State, params: Any, extra: dict[str, Any]
) -> tuple[PyTree, State]:
    grads = grads.fast if is_pair(grads) else grads
    layout = Layout(params.slow)
    state = state._replace(links=_with_slow(unpadded(state.links), layout))
    fast, state = update(grads, state, params.fast, **extra)
    fast_updates = layout.view(fast, "lookahead: the fast params")
    moves = {
        i: jnp.zeros_like(x)
        for i in range(len(layout.leaves))
        if (x := fast_updates[i]) is not None
    }
    for entry in find(state, "lookahead"):
        for i, target in _stored(entry, layout)[1].items():
            moves[i] = target.astype(jnp.result_type(layout.leaves[i])) - layout.leaves[i]
    return type(params)(fast, layout.build(moves)), state


def _stored(entry: Any, layout: Layout) -> tuple[View, dict[int, Any]]:
    view = layout.view(entry["slow"], "lookahead: the state")
    return view, {i: view[i] for i in range(len(layout.leaves)) if view[i] is not None}


def _with_slow(entries: Any, layout: Layout) -> Any:
    """The links' entries, with the user's slow params in the place of the stored ones."""
    if not isinstance(entries, dict):
        return entries
    if "lookahead" not in entries:
        return {name: _with_slow(entry, layout) for name, entry in entries.items()}
    view, stored = _stored(entries["lookahead"], layout)
    given = {i: jnp.asarray(layout.leaves[i]) for i in stored}
    slow = {i: unrounded_value(stored[i], x) if is_narrow(x.dtype) else x for i, x in given.items()}
    return entries | {"lookahead": {"slow": view.replace(slow)}}
