"""The gradients of one update: from the user's tree to clean leaves, and back as updates."""

from typing import Any

import jax.numpy as jnp

from gradtx.core.layout import View
from gradtx.core.leaves import is_float, is_float0, misfit
from gradtx.core.link import Link
from gradtx.core.parts import Shards
from gradtx.core.scope import Leaves, Scope
from gradtx.numerics import sharded_like
from gradtx.numerics.shards import spanned_axes, spanning, varying, varying_along
from gradtx.tree import PyTree
from gradtx.tree.sparse import Entries, densified, is_sparse


class Gradients:
    """Checks each gradient. A sparse one stays so, unless its position is in `dense`."""

    def __init__(self, given: View, dense: frozenset[int], tx: Link, scope: Scope) -> None:
        self._given, self._scope = given, scope
        self._per_example = any(link.per_example for link in tx.walk())
        self.raw: Leaves = {}
        """The gradients that take part in the step."""
        self.rows: dict[int, Entries] = {}
        self._held: Leaves = {}
        for i, leaf in enumerate(scope.layout.leaves):
            if (g := given[i]) is None:
                continue
            try:
                if scope.params is not None and leaf is None:
                    raise ValueError("is an array, but the parameter is None.")
                param = None if scope.params is None else leaf
                if is_sparse(g):
                    self._add_sparse(i, g, param, i in dense)
                else:
                    self._add(i, g, param)
            except ValueError as problem:
                raise scope.error(f"the gradient of {scope.layout.describe(i)} {problem}") from None
        self.shards = Shards({i: axes for i, g in self.raw.items() if (axes := varying(g))})
        outer = spanning.value
        if any(outer.axes) and (outer.typed or len(outer.axes) == len(self.raw)):
            # Another library's wrapper stands between `across_shards` and this transformation.
            declared = dict(zip(self.raw, spanned_axes(list(self.raw.values())), strict=True))
            self.shards = Shards(self.shards.varying, declared, outer.typed)

    def _add(self, i: int, g: Any, param: Any) -> None:
        if problem := misfit(g, param, self._per_example):
            raise ValueError(problem)
        if param is None and not (is_float(g) or is_float0(g) or g.weak_type):
            raise ValueError(
                f"is {g.dtype}. Make it a float, or pass the params so that its type is known."
            )
        if is_float(g) or (not is_float0(g) and (param is None or is_float(param))):
            g = g if is_float(g) else g.astype(float)
            self.raw[i] = (
                g if param is None else sharded_like(varying_along(g, varying(param)), param)
            )
        else:
            # Adding False keeps any type, whichever library applies the update.
            dtype = getattr(param, "dtype", bool)
            shape = g.shape[self._per_example :]
            self._held[i] = jnp.zeros(shape, dtype if jnp.issubdtype(dtype, jnp.integer) else bool)

    def _add_sparse(self, i: int, g: Any, param: Any, dense: bool) -> None:
        if self._per_example:
            raise ValueError("is sparse, but must be dense, with the examples on its first axis.")
        if param is not None and not is_float(param):
            raise ValueError("is sparse, but the parameter is no array of floats.")
        if dense:
            return self._add(i, densified(g, param), param)
        self.rows[i], values = Entries.merged(g, None if param is None else param.shape)
        return self._add(i, values, None if param is None else self.rows[i].take(param))

    def without_examples(self, steps: Leaves) -> Leaves:
        """Arrays in the shapes of the updates."""
        if not self._per_example:
            return self.raw
        for i, step in steps.items():
            if step.shape != self.raw[i].shape[1:]:
                raise self._scope.error(
                    f"{self._scope.layout.describe(i)} has a gradient for each example, but no "
                    "link that aggregates them reaches it."
                )
        return {i: g[0] for i, g in self.raw.items()}

    def as_given(self, updates: Leaves) -> PyTree:
        """The updates in the gradients' containers, and sharded like the params."""
        like = self.raw | (self._scope.params or {})
        result = {
            i: self.rows[i].like(self._given[i], u) if i in self.rows else sharded_like(u, like[i])
            for i, u in updates.items()
        }
        return self._given.replace(result | self._held)
