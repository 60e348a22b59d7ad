"""A rule's slots on their way between the state and its maths."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core import quantized
from gradtx.core.layout import View
from gradtx.core.leaf import Slot
from gradtx.core.parts import NeedsDense
from gradtx.core.quantized import CODES, is_quantized
from gradtx.core.scope import Scope
from gradtx.numerics import sharded_like


class StoredSlot:
    """One slot of all leaves."""

    def __init__(self, slot: Slot, tree: Any, scope: Scope) -> None:
        self._slot, self._scope = slot, scope
        self._view: View = scope.stored(tree)

    def read(self, i: int, wanted: Any) -> Any:
        """What the maths works on. `wanted` has its shape and sharding, or is `None`."""
        if wanted is None:
            return None
        rows = None if self._slot.like else self._scope.rows.get(i)
        stored: Any = self._scope.check_stored(self._view[i], wanted if rows is None else rows, i)
        self._check_bits(i, stored)
        if not is_quantized(stored) and jnp.iscomplexobj(stored) and not jnp.iscomplexobj(wanted):
            leaf = self._scope.layout.describe(i)
            raise self._scope.error(f"the state of {leaf} is complex, but that leaf is real.")
        if rows is None:
            return sharded_like(stored, wanted) if self._slot.like else stored
        if is_quantized(stored) and rows.indices.shape[1] > 1:
            raise NeedsDense([i])
        return quantized.take_rows(stored, rows) if is_quantized(stored) else rows.take(stored)

    def written(self, values: dict[int, Any], steps: dict[int, Array]) -> Any:
        """The slot's tree, with new values for some leaves."""
        new = {i: self._merged(i, x, steps[i]) for i, x in values.items() if x is not None}
        return self._view.replace(new)

    def _merged(self, i: int, new: Any, step: Array) -> Any:
        old, rows = self._view[i], None if self._slot.like else self._scope.rows.get(i)
        if rows is None:
            return sharded_like(new, old) if self._slot.like else new
        if is_quantized(old):
            return quantized.put_rows(old, rows, new, step=step, keep_nonzero=self._slot.real)
        return rows.put(old, new)

    def _check_bits(self, i: int, stored: Any) -> None:
        bits = self._scope.bits
        held = 8 * stored[CODES].dtype.itemsize if is_quantized(stored) else None
        if held != bits and (held or self._slot.code_type(stored, bits)):
            was, wanted = (f"quantized to {n} bits" if n else "not quantized" for n in (held, bits))
            raise self._scope.error(
                f"the state of {self._scope.layout.describe(i)} is {was}, but this optimizer's is "
                f"{wanted}. Use gradtx.convert_state(tx, state, params)."
            )
