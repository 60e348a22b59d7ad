"""What a rule's maths sees of one leaf, and the calls of that maths.

The calls are jitted, so that leaves of one shape are traced once.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.backend import cpu, shards
from gradtx.core.storage import quantized
from gradtx.core.storage.slots import History, Slot
from gradtx.core.storage.stochastic import rounded_slot
from gradtx.core.trees.layout import CODES
from gradtx.core.trees.leaves import fill_like, is_float, storage_dtype
from gradtx.numerics import cast, is_narrow, real_dtype, widen, working_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Leaf:
    """What a rule's maths sees besides the gradient. gradtx makes these, and you only read them.

    Each slot, each shared number, whatever else `accumulate` returned, and the output of each
    transformation among the rule's fields is an attribute too.

    Args:
        slots: The slots, by name.
        others: Those other attributes, by name.
        param: The parameter, if the rule sets `needs_params`.
        summary: What the rule's `summarize` returned for this step.
        extra: The keyword arguments of `update` that the rule lists in `extra_args`.
        step: The number t of this step, from 1.
        time: t as a float.
        rounding_key: It selects the random bits, if 16-bit slots are rounded stochastically.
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
    rounding_key: Any = None
    """What selects the random bits, if 16-bit slots are rounded stochastically."""

    def __getattr__(self, name: str) -> Any:
        known = self.others | self.slots
        if name not in known:
            raise AttributeError(f"The rule has no slot {name!r}. It has {list(known)}.")
        return known[name]


def check_names(owner: str, taken: Iterable[str], **kinds: Iterable[str]) -> None:
    """Refuses two things that would be the same attribute of a `Leaf`."""
    seen = {*Leaf.__dataclass_fields__, *taken}
    for kind, names in kinds.items():
        for name in names:
            if name in seen:
                what = kind.replace("_", " ")
                raise ValueError(f"{owner}: leaf.{name} is taken, so rename the {what} {name!r}.")
            seen.add(name)


@jax.jit(static_argnames=("bits", "narrow"))
def init_slots(
    rule: Any, param: Array, bits: int | None = None, narrow: bool = False
) -> dict[str, Any]:
    """The slots of a new state. With `narrow`, moments are bfloat16: float16 would underflow."""
    working = working_dtype(param.dtype)

    def first(slot: Slot) -> Any:
        if (template := param if slot.like is None else slot.like(param)) is None:
            return None
        if slot.like and not template.shape:
            template = shards.add_shards(template, *shards.spanned_axes([param]))
        value = slot.initial(widen(param)) if callable(slot.initial) else slot.initial
        is_real = slot.real or slot.dtype is bool
        is_narrowed = narrow and slot.dtype is None and not (slot.is_exact or slot.like)
        requested = jnp.bfloat16 if is_narrowed else slot.dtype
        dtype = storage_dtype(real_dtype(working) if is_real else working, requested)
        x = fill_like(template, value, dtype)
        if code_type := slot.code_type(x, bits):
            # Else XLA would encode the constant while it compiles, which takes minutes.
            return quantized.encoded(jax.lax.optimization_barrier(x), quantized.blank(x, code_type))
        return x

    return {name: first(slot) for name, slot in rule.in_dtype(working).slots().items()}


@jax.jit(static_argnames="computed")
def accumulate(
    rule: Any, g: Array, leaf: Leaf, turn: Array | None = None, computed: bool = False
) -> tuple[Any, Any, Any]:
    """The new slots, the other values that the rule hands to its `direction`, and the next turn."""

    def step() -> tuple[Any, Any, Any]:
        wide = widen(g)
        typed, ready, scales = rule.in_dtype(wide.dtype), opened(leaf, wide), {}
        if coded:
            # The maths runs once for the blocks' scales, and once for the codes.
            first, again = typed.accumulate(wide, ready), dict(leaf.slots)
            for k, old in coded.items():
                scales[k], again[k] = quantized.scales_for(first[k], old, rule.slots()[k].real)
            ready = opened(dataclasses.replace(leaf, slots=again), wide)

        def maths(g: Array, slots: Any, param: Any) -> dict[str, Any]:
            old = dataclasses.replace(ready, slots=slots, param=param)
            return cpu.appending(lambda: typed.accumulate(g, old), leaf.step > 0, slots, histories)

        new, next_turn = cpu.overwrite(maths, wide, ready, leaf.param, turn, computed, rule.costly)
        present = {name: old for name, old in leaf.slots.items() if old is not None}
        if not new.keys() >= present.keys():
            raise ValueError(f"{rule.name}: accumulate returned {list(new)}, not {list(present)}.")
        handed = {name: value for name, value in new.items() if name not in leaf.slots}
        check_names(rule.name, leaf.others, value=handed)
        kept = {name: _kept(new[name], scales.get(name), rule, name, leaf) for name in present}
        return leaf.slots | kept, handed, next_turn

    coded: Any = {name: x for name, x in leaf.slots.items() if isinstance(x, Mapping)}
    histories = [k for k, slot in rule.slots().items() if isinstance(slot, History)]
    return cpu.in_a_branch(step, leaf.step > 0, leaf.slots) if coded else step()


@jax.jit
def tally(rule: Any, g: Array, old: Leaf, new: Leaf) -> dict[str, Array]:
    g = widen(g)
    return rule.in_dtype(g.dtype).tally(g, opened(old, g), opened(new, g))


@jax.jit(static_argnames="final")
def direction(rule: Any, g: Array, leaf: Leaf, final: bool = False) -> Array:
    g = widen(g)
    if final:
        slots, others, param = cpu.reread((leaf.slots, leaf.others, leaf.param))
        leaf = dataclasses.replace(leaf, slots=slots, others=others, param=param)
    result = rule.in_dtype(g.dtype).direction(g, opened(leaf, g))
    _check_shape(result, g.shape[rule.per_example :], rule, "the direction")
    result = cast(result, g.dtype)
    result = result if any(jax.typeof(result).sharding.spec) else shards.sharded_like(result, g)
    if not (final and rule.needs_params):
        return result
    # The update overwrites the parameter, which a slot that follows it still has to read.
    return cpu.after(result, *(leaf.slots[k] for k, slot in rule.slots().items() if slot.is_exact))


def opened(leaf: Leaf, g: Array) -> Leaf:
    """The leaf with its arrays decoded, and in the precision of g."""
    real = real_dtype(g.dtype)

    def decoded(x: Any) -> Array:
        x = quantized.decoded(dict(x)) if isinstance(x, Mapping) else x
        return cast(x, storage_dtype(x.dtype, real)) if is_float(x) else x

    slots = {name: decoded(x) for name, x in leaf.slots.items()}
    others, param = jax.tree.map(decoded, (leaf.others, leaf.param))
    time = leaf.step.astype(real)
    return dataclasses.replace(leaf, slots=slots, others=others, param=param, time=time)


def _check_shape(result: Array, shape: tuple[int, ...], rule: Any, what: str) -> None:
    if jnp.shape(result) != shape:
        raise ValueError(f"{rule.name}: {what} has shape {jnp.shape(result)}, not {shape}.")


def _kept(new: Array, scales: Any, rule: Any, name: str, leaf: Leaf) -> Any:
    """A slot's new value, in the form of its old one."""
    old = leaf.slots[name]
    array = old[CODES] if isinstance(old, Mapping) else old
    if jnp.iscomplexobj(new) and not jnp.iscomplexobj(array):
        raise ValueError(f"{rule.name}: a complex value cannot go in the real slot {name!r}.")
    _check_shape(new, array.shape, rule, name)
    if array is not old:
        return quantized.encoded(new, old, leaf.step, rule.slots()[name].real, scales=scales)
    if leaf.rounding_key is not None and is_float(old) and is_narrow(old.dtype):
        new = rounded_slot(widen(new), old.dtype, leaf.rounding_key, name)
    return shards.varying_along(cast(new, old.dtype), shards.varying(old))
