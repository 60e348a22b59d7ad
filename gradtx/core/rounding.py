"""Keeps the steps that are too small for a 16-bit parameter.

The state holds each such parameter in float32 as well. The step is added there, and the update is
the move that takes the parameter to the rounded sum. This is Kahan summation with the sum stored
in the place of the error, which lets it work when `update` is called without the params.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.layout import View
from gradtx.core.scope import Leaves, Scope
from gradtx.numerics import is_narrow, reread, round_to, sharded_like, straight_through, widen
from gradtx.numerics.batches import call_each
from gradtx.tree import PyTree


def start_unrounded(stepped: Iterable[int], scope: Scope) -> Any:
    """The first value of `State.unrounded`."""
    if not scope.layout.leaves:
        # `optax.tree_map_params` learns the state's structure from a tree without leaves. Where
        # that shows one array, it accepts any subtree.
        return jnp.zeros(())
    groups: dict[str, Leaves] = {}
    for i in stepped:
        if is_narrow((param := scope.layout.leaves[i]).dtype):
            groups.setdefault(param.dtype.name, {})[i] = widen(param)
    return {name: scope.layout.build(group) for name, group in groups.items()}


class Unrounded:
    """`State.unrounded` during one update."""

    def __init__(self, trees: PyTree, scope: Scope) -> None:
        self._trees, self._scope = trees, scope
        groups = trees.items() if scope.layout.leaves else ()
        self._views: dict[str, View] = {k: scope.stored(tree) for k, tree in groups}

    def dtype(self, index: int) -> np.dtype | None:
        """The type that a 16-bit parameter had at `init`."""
        names = [name for name, view in self._views.items() if view[index] is not None]
        return jnp.dtype(names[0]) if names else None

    def exact(self, params: Leaves) -> Leaves:
        """The params, with the unrounded values of those that have 16 bits."""
        stored = {i: x for v in self._views.values() for i in params if (x := v[i]) is not None}
        return params | {i: unrounded_value(x, params[i]) for i, x in stored.items()}

    def add(self, steps: Leaves, params: Leaves | None) -> tuple[Leaves, PyTree]:
        """The updates of the 16-bit leaves among `steps`, and the new trees."""
        updates, trees, rows = {}, {}, self._scope.rows
        for name, view in self._views.items():
            calls: dict[np.dtype, dict[int, Any]] = {}
            for i, step in steps.items():
                if view[i] is not None:
                    stored = self._scope.check_stored(view[i], rows.get(i, step), i)
                    held = stored, None if params is None else params[i]
                    held = jax.tree.map(rows[i].take, held) if i in rows else held
                    dtype = jnp.dtype(name) if params is None else params[i].dtype
                    calls.setdefault(dtype, {})[i] = step, *held
            sums = {}
            for dtype, alike in calls.items():
                for i, (move, total) in call_each(_add, alike, dtype=dtype).items():
                    updates[i] = move
                    sums[i] = rows[i].put(view[i], total) if i in rows else total
            trees[name] = view.replace(sums)
        return updates, trees or self._trees


@jax.jit
def unrounded_value(stored: Array, param: Array) -> Array:
    """The stored value, unless something else has changed the parameter since."""
    before = param.astype(stored.dtype)
    return jnp.where(round_to(stored, param.dtype) == before, stored, before)


@jax.jit(static_argnames="dtype")
def _add(step: Array, stored: Array, param: Array | None, dtype: np.dtype) -> tuple[Array, Array]:
    before = round_to(stored, dtype) if param is None else param.astype(stored.dtype)
    step = sharded_like(step.astype(stored.dtype), stored)
    total = (stored if param is None else unrounded_value(stored, param)) + step
    move = round_to(reread(total), dtype) - before
    return straight_through(move, step).astype(dtype), total
