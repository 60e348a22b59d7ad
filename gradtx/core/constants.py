"""Taking functions, strings and flags through `jax.jit`, inside trees that also hold arrays."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.core.leaves import is_float0
from gradtx.tree import PyTree

_TRACEABLE = (jax.Array, jax.core.Tracer, np.ndarray, np.generic, float, int, complex)


@jax.tree_util.register_static
class Constant:
    """A value inside a tree's structure. One that has no hash is compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = type(value), value if isinstance(value, Hashable) else id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


def hide_constants(tree: PyTree) -> PyTree:
    """Moves each leaf that is no number or array into the tree's structure."""
    # Judging each type once is much faster than judging each leaf.
    kinds = set(map(type, jax.tree.leaves(tree)))
    fixed = {k for k in kinds if not issubclass(k, _TRACEABLE) or issubclass(k, bool | str)}
    return jax.tree.map(lambda x: Constant(x) if type(x) in fixed else x, tree) if fixed else tree


def show_constants(tree: PyTree) -> PyTree:
    """The inverse of `hide_constants`. Numbers become arrays even if no `jit` came between."""

    def shown(x: Any) -> Any:
        if isinstance(x, Constant):
            return x.value
        is_ready = isinstance(x, jax.Array | jax.core.Tracer) or is_float0(x)
        return x if is_ready else jnp.asarray(x)

    return jax.tree.map(shown, tree, is_leaf=lambda x: isinstance(x, Constant))
