"""A whole step in one call, for gradtx's transformations and for those of other libraries."""

from typing import Any

from gradtx.core.apply import apply_updates, with_leaves
from gradtx.core.paired import is_pair
from gradtx.core.state import State, as_state
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.pytrees import PyTree


def apply_gradients(
    tx: Any, grads: PyTree, state: Any, params: PyTree, **extra: Any
) -> tuple[PyTree, Any]:
    """Makes one step: `tx.update` and `apply_updates` in one call.

    Where `MultiSteps` only accumulates, it reads and writes neither the params nor the inner state.

    Args:
        tx: Any transformation, optax's too.
        grads: The gradients.
        state: The state, from `tx.init` or from the last step.
        params: The params.
        **extra: Keyword arguments for `tx.update`, such as `value`.

    Returns:
        The new params and the new state.

    Examples:
        >>> tx = gradtx.sgd(0.5)
        >>> params, state = gradtx.apply_gradients(tx, {"w": 1.0}, tx.init({"w": 2.0}), {"w": 2.0})
        >>> params
        {'w': Array(1.5, dtype=float32)}
    """
    try:
        own = as_transformation(tx)
    except ValueError as error:
        raise TypeError(f"apply_gradients: the first argument {error}") from None
    if params is None:
        raise TypeError("apply_gradients: params is None, so there is nothing to update.")
    if isinstance(params, State):
        raise TypeError("The order of the arguments is apply_gradients(tx, grads, state, params).")
    update = tx.update if hasattr(tx, "update") else tx[1]
    is_ours = getattr(update, "__func__", None) is GradientTransformation.update
    if is_ours and own is update.__self__ and not is_pair(own, params):
        changed, state = own._step(grads, as_state(state, own.name), params, extra, apply=True)
        return with_leaves(params, changed), state
    updates, state = update(grads, state, params, **extra)
    return apply_updates(params, updates), state
