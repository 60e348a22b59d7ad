"""The inner optimizer, whichever library it comes from."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.core.layout import Layout
from gradtx.core.reach import Reach, reach
from gradtx.core.scope import Leaves, Scope
from gradtx.core.state import as_state
from gradtx.core.transformation import Foreign, as_transformation
from gradtx.meta.inputs import is_trainable
from gradtx.meta.unconstrained import Learnable
from gradtx.rules.scaling import conjugate
from gradtx.tree import PyTree


class InnerOptimizer:
    """Another library's optimizer keeps its own state, and sees only the floats of the params."""

    def __init__(self, tx: Any, caller: str) -> None:
        try:
            self.tx = tx.optimizer if isinstance(tx, Learnable) else as_transformation(tx)
        except ValueError as error:
            raise TypeError(f"{caller}: tx {error}") from None

    def reach(self, params: PyTree, floats: Leaves) -> Reach:
        count = jnp.zeros((), jnp.int32)
        return reach(self.tx, Scope(self.tx.name, Layout(params), frozenset(floats), floats, count))

    def takes(self, keyword: str) -> bool:
        return any(link.takes(keyword) for link in self.tx.walk())

    def start(self, params: PyTree, state: Any) -> Any:
        if isinstance(self.tx, Foreign):
            return self.tx.init_fn(_floats_of(params)) if state is None else state
        return self.tx.init(params) if state is None else as_state(state, self.tx.name)

    def update(
        self, grads: PyTree, state: Any, params: PyTree, loss: Array, loss_of: Callable[..., Array]
    ) -> tuple[PyTree, Any]:
        if not any(isinstance(link, conjugate) for link in self.tx.walk()):
            grads = jax.tree.map(jnp.conj, grads)
        known = {"value": loss, "grad": grads, "value_fn": loss_of}
        extra = {k: v for k, v in known.items() if self.takes(k)}
        if isinstance(self.tx, Foreign):
            return self.tx.update_fn(grads, state, _floats_of(params), **extra)
        return self.tx.update(grads, state, params, **extra)


def _floats_of(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x if is_trainable(x) else None, params)
