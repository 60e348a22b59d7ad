"""A state in fewer bits."""

import numbers
from typing import Any

from gradtx.core.context import Context
from gradtx.core.module.base import static
from gradtx.core.transformation import Wrapper


def _as_bits(bits: Any) -> int:
    if not isinstance(bits, numbers.Integral) or bits not in (8, 16):
        raise ValueError(f"must be 8 or 16, got {bits!r}.")
    return int(bits)


class quantize_state(Wrapper):
    """Stores `inner`'s moments in 8 or 16 bits an element, with a scale for each block.

    Arithmetic stays in float32, and rounding is dithered, so slow averages keep moving.
    Leaves of under 4,096 elements stay whole, as do complex ones, copies of the params, totals of
    gradients and the statistics of matrices. It cannot be differentiated through.

    >>> state = gradtx.quantize_state(gradtx.adam(1e-3), bits=8).init(jnp.zeros((256, 256)))
    >>> round(sum(x.nbytes for x in jax.tree.leaves(state)) / 256**2, 3)
    2.125
    """

    bits: int = static(8, convert=_as_bits)

    def inner_context(self, ctx: Context, inner: Context) -> Context:
        return inner.replace(bits=self.bits)
