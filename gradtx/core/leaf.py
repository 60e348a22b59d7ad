"""What a rule sees of one leaf, and the calls of its maths on that leaf."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx.core.hyper import hyper_fields
from gradtx.core.leaves import fill_like, is_float, storage_dtype
from gradtx.numerics import cast, real_dtype, reread, sharded_like, widen, working_dtype

_SMALL_LEAF = 16_384


@dataclasses.dataclass(frozen=True)
class Slot:
    """An array that a rule keeps for each leaf, by default with the leaf's shape and sharding.

    Attributes:
        initial: What it is filled with, or a function from the parameter to its first value.
        real: Whether it is real even for a complex leaf, as a second moment is.
        dtype: The type to store it in. The default is the leaf's, and at least 32 bits.
        like: For another shape, a function from the parameter to an array of that shape, such as
            `jnp.sum`, or to `None` where the leaf needs no such slot.
    """

    initial: Any = 0.0
    real: bool = False
    dtype: DTypeLike | None = None
    like: Callable[[Array], Array | None] | None = None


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


def in_precision(rule: Any, dtype: DTypeLike) -> Any:
    """The rule with its hyperparameters in the real type of a leaf's arithmetic."""
    to_real: Callable[[Array], Array] = functools.partial(cast, dtype=real_dtype(dtype))
    return rule._with(**jax.tree.map(to_real, hyper_fields(rule)))


def _opened(leaf: Leaf, g: Array, fresh: bool = False) -> Leaf:
    def opened(x: Array) -> Array:
        x = reread(x) if fresh else x
        return cast(x, storage_dtype(x.dtype, real_dtype(g.dtype))) if is_float(x) else x

    slots, others, param = jax.tree.map(opened, (leaf.slots, leaf.others, leaf.param))
    time = leaf.step.astype(real_dtype(g.dtype))
    return dataclasses.replace(leaf, slots=slots, others=others, param=param, time=time)


def _checked(result: Array, shape: tuple[int, ...], rule: Any, what: str) -> Array:
    if jnp.shape(result) != shape:
        raise ValueError(f"{rule.name}: {what} has shape {jnp.shape(result)}, not {shape}.")
    return result


# These are jitted, so that leaves of one shape are traced once.


@jax.jit
def start(rule: Any, param: Array) -> dict[str, Array | None]:
    working = working_dtype(param.dtype)

    def first(slot: Slot) -> Array | None:
        if (template := param if slot.like is None else slot.like(param)) is None:
            return None
        value = slot.initial(widen(param)) if callable(slot.initial) else slot.initial
        is_real = slot.real or slot.dtype is bool
        dtype = storage_dtype(real_dtype(working) if is_real else working, slot.dtype)
        return fill_like(template, value, dtype)

    return {name: first(slot) for name, slot in in_precision(rule, working).slots().items()}


@jax.jit
def accumulate(rule: Any, g: Array, leaf: Leaf, turn: Array | None) -> tuple[Any, Any, Any]:
    """The new slots, the other values that the rule hands to its `direction`, and the next `turn`.

    A number that is handed on comes from a reduction, whose terms XLA may store. `turn` is false,
    but makes each leaf wait for the one before, so that they all share their temporaries.
    """
    g = widen(g) if turn is None else jnp.where(turn, 0, widen(g))
    new = in_precision(rule, g.dtype).accumulate(g, _opened(leaf, g))
    present = {name: old for name, old in leaf.slots.items() if old is not None}
    if not new.keys() >= present.keys():
        raise ValueError(f"{rule.name}: accumulate returned {list(new)}, not {list(present)}.")
    for name, old in present.items():
        if jnp.iscomplexobj(new[name]) and not jnp.iscomplexobj(old):
            raise ValueError(f"{rule.name}: a complex value cannot go in the real slot {name!r}.")
    kept = {k: cast(_checked(new[k], old.shape, rule, k), old.dtype) for k, old in present.items()}
    handed = {k: value for k, value in new.items() if k not in leaf.slots}
    marks = [x for x in handed.values() if is_float(x) and (rule.costly or not x.shape)]
    for x in (x.ravel()[0] for x in marks if g.size > _SMALL_LEAF):
        turn = (x.real < 0) & (x.real > 0) | (False if turn is None else turn)
    return leaf.slots | kept, handed, turn


@jax.jit
def tally(rule: Any, g: Array, old: Leaf, new: Leaf) -> dict[str, Array]:
    g = widen(g)
    return in_precision(rule, g.dtype).tally(g, _opened(old, g), _opened(new, g))


@functools.partial(jax.jit, static_argnums=3)
def direction(rule: Any, g: Array, leaf: Leaf, final: bool) -> Array:
    g = widen(g)
    result = in_precision(rule, g.dtype).direction(g, _opened(leaf, g, fresh=final))
    result = sharded_like(result, g)
    return cast(_checked(result, g.shape[rule.per_example :], rule, "the direction"), g.dtype)
