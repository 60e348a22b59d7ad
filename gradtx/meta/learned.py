"""What `online` and the evolution strategies learn: an optimizer, any pytree, or both."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx.meta.inputs import is_trainable, strongly_typed
from gradtx.meta.unconstrained import Learnable
from gradtx.pytrees import PyTree


class Learned:
    def __init__(self, name: str, verb: str, tx: Any, hyper: PyTree, outer_loss: Any) -> None:
        def as_float(path: Any, x: Any) -> Any:
            if not is_trainable(x := float(x) if type(x) is int else x):
                raise TypeError(f"{name}: hyper{jax.tree_util.keystr(path)} must hold floats.")
            return strongly_typed(jnp.asarray(x))

        self.tx, self.hyper = tx, jax.tree.map_with_path(as_float, hyper)
        self._learns_tx, self._learns_hyper = isinstance(tx, Learnable), hyper is not None
        if not (self._learns_tx or jax.tree.leaves(hyper)):
            raise TypeError(
                f'{name}: say what to {verb}, as in meta.learnable(tx, "learning_rate"), or with '
                "hyper=."
            )
        if self._learns_hyper and outer_loss is None:
            raise TypeError(
                f"{name}: with hyper, pass an outer_loss. A loss that reads hyper can be lowered "
                "without training any better."
            )

    @property
    def tree(self) -> PyTree:
        if self._learns_tx and self._learns_hyper:
            return self.tx, self.hyper
        return self.tx if self._learns_tx else self.hyper

    def parts(self, tree: PyTree) -> tuple[Any, PyTree]:
        """The optimizer and `hyper`, from a tree like `self.tree`."""
        if self._learns_tx and self._learns_hyper:
            return tree
        return (tree, None) if self._learns_tx else (self.tx, tree)
