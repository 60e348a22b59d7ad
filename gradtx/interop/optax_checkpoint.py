"""Telling a whole checkpoint from the optimizer's state inside it."""

from gradtx.core.state import State
from gradtx.interop.entries import Entry
from gradtx.interop.optax_forms import recognized
from gradtx.pytrees import PyTree

_STATE_NAMES = "opt_state", "optimizer_state"


def refuse_other_things(source: Entry, params: PyTree) -> None:
    """After a failed import, says so if `source` seems to be no optax state at all.

    A named chain or a hand-written link may look like a checkpoint, so this cannot come first.
    """
    if isinstance(source.value, State):
        raise ValueError("from_optax: optax_state is gradtx's state already. Pass it to update.")
    if (inside := _named_state(source)) is not None:
        raise ValueError(
            "from_optax: optax_state holds more than the optimizer's state, as a checkpoint or a "
            f"TrainState does. Pass {inside.place} alone."
        )
    paths = {path for path, _ in Entry(params, "params").arrays()}
    is_holder = not recognized(source) and (source.kind is None or "params" in source.children)
    for entry in (source, *source.children.values()) if is_holder else ():
        # Any counter would match params that are one bare array.
        if any(paths) and paths == {path for path, _ in entry.arrays()}:
            raise ValueError(
                f"from_optax: {entry.place} looks like the params. Pass the optimizer's state "
                "alone, and the params after it: from_optax(tx, optax_state, params)."
            )


def _named_state(entry: Entry) -> Entry | None:
    # SAM's own state has a field `opt_state`.
    if recognized(entry):
        return None
    for name, child in entry.children.items():
        if (found := child if name in _STATE_NAMES else _named_state(child)) is not None:
            return found
    return None
