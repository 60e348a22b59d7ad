"""What a rule keeps for each leaf, and its way between the state and the maths.

A slot may be stored quantized, and a sparse gradient touches only some of its rows. The maths sees
neither: it gets an array in the shape of its gradient.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gradtx.backend.cpu import after
from gradtx.backend.shards import explicit_spec
from gradtx.core.context import Context
from gradtx.core.storage import quantized
from gradtx.core.trees.layout import CODES
from gradtx.numerics import sharded_like


@dataclasses.dataclass(frozen=True)
class Slot:
    """An array that a rule keeps for each leaf, by default with the leaf's shape and sharding.

    Args:
        initial: What it is filled with, or a function from the parameter to its first value.
        real: Whether it is real even for a complex leaf, as a second moment is.
        dtype: The type to store it in. The default is the leaf's, and at least 32 bits.
        like: For another shape, a function from the parameter to an array of that shape, such as
            `jnp.sum`, or to `None` where the leaf needs no such slot.
        exact: Whether it holds a point or a total that must not be quantized, or left behind on the
            rows that a sparse gradient skips. That is so too if `initial` is a function.
    """

    initial: Any = 0.0
    real: bool = False
    dtype: DTypeLike | None = None
    like: Callable[[Array], Array | None] | None = None
    exact: bool = False

    is_stack: ClassVar[bool] = False

    @property
    def is_exact(self) -> bool:
        return self.exact or callable(self.initial)

    def code_type(self, x: Any, bits: int | None) -> np.dtype | None:
        """The type of the codes that hold x in this slot, if it is worth quantizing."""
        if bits is None or self.is_exact or self.like or x.size < quantized.SMALLEST_LEAF:
            return None
        saves = jnp.issubdtype(x.dtype, jnp.floating) and 8 * x.dtype.itemsize > bits
        return np.dtype(f"int{bits}") if saves else None

    def read(self, stored: Any, wanted: Any, i: int, ctx: Context) -> Any:
        """What the maths works on. `wanted` has its shape and sharding, or is `None`."""
        if wanted is None:
            return None
        rows = None if self.like else ctx.sparse.get(i)
        ctx.check_stored(stored, rows or wanted, i)
        held = None if isinstance(stored, Array) else 8 * stored[CODES].dtype.itemsize
        if held != ctx.bits and (held or self.code_type(stored, ctx.bits)):
            was, now = (
                f"quantized to {n} bits" if n else "not quantized" for n in (held, ctx.bits)
            )
            raise ctx.plan.error(
                f"the state of {ctx.plan.layout.describe(i)} is {was}, but this optimizer's is "
                f"{now}. Use gradtx.convert_state(tx, state, params)."
            )
        if not held and jnp.iscomplexobj(stored) and not jnp.iscomplexobj(wanted):
            leaf = ctx.plan.layout.describe(i)
            raise ctx.plan.error(f"the state of {leaf} is complex, but that leaf is real.")
        if rows is None:
            # A stack is moved with those of other leaves.
            stays = not self.like or (self.is_stack and not any(explicit_spec(wanted)))
            return stored if stays else sharded_like(stored, wanted)
        return quantized.take_rows(stored, rows) if held else rows.take(stored)

    def write(self, stored: Any, new: Any, step: Array, i: int, ctx: Context) -> Any:
        """What to store, once the maths has turned the result of `read` into `new`."""
        if self.like or i not in ctx.sparse:
            return sharded_like(new, stored) if self.like else new
        if isinstance(stored, Array):
            return ctx.sparse[i].put(stored, new)
        return quantized.put_rows(stored, ctx.sparse[i], new, step=step, keep_nonzero=self.real)


class History(Slot):
    """A slot with earlier values along its first axis, of which each step writes only one."""


def replacing(old: Array, new: Array, *read_from_old: Array) -> Array:
    """`new`, to be stored in the place of `old`, from which this step has computed other values."""
    return after(new, *read_from_old).astype(old.dtype)
