"""What a rule sees of one leaf, and what it keeps for it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gradtx.core import quantized
from gradtx.numerics import cast


@dataclasses.dataclass(frozen=True)
class Slot:
    """An array that a rule keeps for each leaf, by default with the leaf's shape and sharding.

    Attributes:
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

    @property
    def is_exact(self) -> bool:
        return self.exact or callable(self.initial)

    def code_type(self, x: Any, bits: int | None) -> np.dtype | None:
        """The type of the codes that hold x in this slot, if it is worth quantizing."""
        if bits is None or self.is_exact or self.like or x.size < quantized.SMALLEST_LEAF:
            return None
        saves = jnp.issubdtype(x.dtype, jnp.floating) and 8 * x.dtype.itemsize > bits
        return np.dtype(f"int{bits}") if saves else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Leaf:
    """What a rule's maths sees besides the gradient.

    Each slot, each shared number, whatever else `accumulate` returned, and the output of each
    transformation among the rule's fields is an attribute too.
    """

    slots: dict[str, Any]
    others: dict[str, Any]
    param: Any
    """The parameter, if the rule sets `needs_params`."""
    summary: Any
    """What the rule's `summarize` returned for this step."""
    extra: Mapping[str, Any]
    """The keyword arguments of `update` that the rule lists in `extra_args`."""
    step: Array
    """The number t of this step, from 1."""
    time: Any = None
    """t as a float."""

    def __getattr__(self, name: str) -> Any:
        known = self.others | self.slots
        if name not in known:
            raise AttributeError(f"The rule has no slot {name!r}. It has {list(known)}.")
        return known[name]


def loss_value(leaf: Leaf, owner: str) -> Array:
    """The `value` that `update` was given, as a float."""
    value = leaf.extra["value"]
    if getattr(value, "shape", None) != ():
        raise ValueError(f"{owner}: value must be the loss, a single number, got {value!r}.")
    return cast(value, leaf.time.dtype)
