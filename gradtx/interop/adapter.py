"""Handing a transformation to other libraries."""

from typing import Any

from gradtx.core.state import State
from gradtx.core.transformation import GradientTransformation
from gradtx.tree import PyTree


def to_optax(tx: GradientTransformation) -> Any:
    """`tx` as an `optax.GradientTransformationExtraArgs`.

    optax's wrappers take `tx` as it is, but pass extra arguments only to their own type. They pass
    each link all of them, so the result ignores those that `tx` does not take.
    """
    import optax

    def update(updates: PyTree, state: State, params: PyTree = None, **extra: Any) -> Any:
        taken = {
            k: v for k, v in extra.items() if any(link.accepts(k, extra) for link in tx.walk())
        }
        return tx.update(updates, state, params, **taken)

    return optax.GradientTransformationExtraArgs(tx.init, update)
