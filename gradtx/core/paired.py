"""optax's protocol for `lookahead`, in which the params are a pair but the gradient is not."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from gradtx.core.layout import Layout
from gradtx.core.state import State, find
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
    fast, state = update(grads, state, params.fast, slow_params=params.slow, **extra)
    layout = Layout(params.slow)
    moves = {}
    for entry in find(state, "lookahead"):
        targets = layout.view(entry["slow"], "lookahead: the state")
        for i, old in enumerate(layout.leaves):
            if targets[i] is not None:
                moves[i] = targets[i].astype(jnp.result_type(old)) - old
    return type(params)(fast, layout.build(moves)), state
