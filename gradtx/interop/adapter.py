"""Handing a transformation to other libraries."""

from typing import Any

from gradtx.core.state import State
from gradtx.core.transformation import GradientTransformation
from gradtx.pytrees import PyTree


def to_optax(tx: GradientTransformation) -> Any:
    """Wraps a transformation in optax's own class, which libraries such as NumPyro insist on.

    optax's wrappers take `tx` as it is, but pass keyword arguments only to their own class. The
    result ignores those that `tx` does not take.

    Args:
        tx: The transformation.

    Returns:
        An `optax.GradientTransformationExtraArgs`.
    """
    import optax

    def update(updates: PyTree, state: State, params: PyTree = None, **extra: Any) -> Any:
        # In optax's chain, every link gets the other links' arguments too.
        taken = {
            k: v for k, v in extra.items() if any(link.accepts(k, extra) for link in tx.walk())
        }
        return tx.update(updates, state, params, **taken)

    return optax.GradientTransformationExtraArgs(tx.init, update)
