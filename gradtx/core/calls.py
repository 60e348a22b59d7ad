"""The calls of a rule's maths on one leaf."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx.core import quantized
from gradtx.core.fields import hyper_fields
from gradtx.core.leaf import Leaf, Slot
from gradtx.core.leaves import fill_like, is_float, storage_dtype
from gradtx.core.mixing import mixes
from gradtx.core.parts import NeedsDense
from gradtx.core.quantized import is_quantized
from gradtx.core.scope import Scope
from gradtx.numerics import cast, real_dtype, reread, sharded_like, widen, working_dtype
from gradtx.numerics.reductions import is_converted, unstored
from gradtx.numerics.shards import (
    add_shards,
    explicit_spec,
    may_be_split,
    spanned_axes,
    spread_like,
    varying,
    varying_along,
)
from gradtx.numerics.staging import false_after, is_large


def in_precision(rule: Any, dtype: DTypeLike) -> Any:
    """The rule with its hyperparameters in the real type of a leaf's arithmetic."""
    to_real: Callable[[Array], Array] = functools.partial(cast, dtype=real_dtype(dtype))
    return rule._with(**jax.tree.map(to_real, hyper_fields(rule)))


def _opened(leaf: Leaf, g: Array, fresh: bool = False) -> Leaf:
    def opened(x: Any) -> Array:
        x = reread(x) if fresh else x
        x = quantized.decoded(x) if is_quantized(x) else x
        return cast(x, storage_dtype(x.dtype, real_dtype(g.dtype))) if is_float(x) else x

    held = leaf.slots, leaf.others, leaf.param
    slots, others, param = jax.tree.map(opened, held, is_leaf=is_quantized)
    time = leaf.step.astype(real_dtype(g.dtype))
    return dataclasses.replace(leaf, slots=slots, others=others, param=param, time=time)


def _checked(result: Array, shape: tuple[int, ...], rule: Any, what: str) -> Array:
    if jnp.shape(result) != shape:
        raise ValueError(f"{rule.name}: {what} has shape {jnp.shape(result)}, not {shape}.")
    return result


def _kept(new: Array, old: Any, rule: Any, name: str, step: Array) -> Any:
    """A slot's new value, in the form of its old one."""
    array = old[quantized.CODES] if is_quantized(old) else old
    if jnp.iscomplexobj(new) and not jnp.iscomplexobj(array):
        raise ValueError(f"{rule.name}: a complex value cannot go in the real slot {name!r}.")
    new = _checked(new, array.shape, rule, name)
    if is_quantized(old):
        return quantized.encoded(new, old, step, rule.slots()[name].real)
    return varying_along(cast(new, old.dtype), varying(old))


# These are jitted, so that leaves of one shape are traced once.


@jax.jit
def first_values(rule: Any, param: Array) -> dict[str, Array | None]:
    """The slots of a new state, as the rule's maths sees them."""
    working = working_dtype(param.dtype)

    def first(slot: Slot) -> Array | None:
        if (template := param if slot.like is None else slot.like(param)) is None:
            return None
        if slot.like and not template.shape:
            template = add_shards(template, *spanned_axes([param]))
        value = slot.initial(widen(param)) if callable(slot.initial) else slot.initial
        is_real = slot.real or slot.dtype is bool
        dtype = storage_dtype(real_dtype(working) if is_real else working, slot.dtype)
        return fill_like(template, value, dtype)

    return {name: first(slot) for name, slot in in_precision(rule, working).slots().items()}


@jax.jit(static_argnames="bits")
def start(rule: Any, param: Array, bits: int | None) -> dict[str, Any]:
    """The slots of a new state, as they are stored."""

    def stored(slot: Slot, x: Array | None) -> Any:
        if x is not None and (code_type := slot.code_type(x, bits)):
            # Else XLA would encode the constant while it compiles, which takes minutes.
            return quantized.encoded(jax.lax.optimization_barrier(x), quantized.blank(x, code_type))
        # The maths of a matrix gathers it, but what is kept between steps can stay split.
        return spread_like(x, param) if x is not None and slot.like and rule.costly else x

    values = first_values(rule, param)
    return {name: stored(slot, values[name]) for name, slot in rule.slots().items()}


@jax.jit(static_argnames="computed")
def accumulate(
    rule: Any, g: Array, leaf: Leaf, turn: Array | None = None, computed: bool = False
) -> tuple[Any, Any, Any]:
    """The new slots, the other values that the rule hands to its `direction`, and the next `turn`.

    A number that is handed on comes from a reduction, whose terms XLA may store. `turn` is false,
    but makes each leaf wait for the one before, so that they all share their temporaries.
    `computed` says that g is not in memory as it is needed: it comes from an earlier link, or has
    to be converted.
    """
    step = functools.partial(_accumulate, rule, g, leaf, turn, computed)
    if not any(map(is_quantized, leaf.slots.values())):
        return step()

    def in_a_branch() -> Any:
        # XLA for CPUs would otherwise encode again for each reader, from copies of the old codes.
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step)[1:])
        return jax.lax.cond(leaf.step > 0, step, lambda: (leaf.slots, *blank))

    return jax.lax.platform_dependent(cpu=in_a_branch, default=step)


def _in_turn(x: Array, turn: Array | None) -> Array:
    return x if turn is None else jnp.where(turn, 0, x)


def _accumulate(
    rule: Any, g: Array, leaf: Leaf, turn: Array | None, computed: bool
) -> tuple[Any, Any, Any]:
    g = _in_turn(widen(g), turn)
    opened = _opened(leaf, g)
    fleeting = [g] * computed + list(filter(is_float, opened.others.values()))
    if leaf.param is not None and is_converted(leaf.param):
        opened = dataclasses.replace(opened, param=_in_turn(opened.param, turn))
        fleeting.append(opened.param)
    with unstored(fleeting):
        new = in_precision(rule, g.dtype).accumulate(g, opened)
    present = {name: old for name, old in leaf.slots.items() if old is not None}
    if not new.keys() >= present.keys():
        raise ValueError(f"{rule.name}: accumulate returned {list(new)}, not {list(present)}.")
    kept = {k: _kept(new[k], old, rule, k, leaf.step) for k, old in present.items()}
    handed = {k: value for k, value in new.items() if k not in leaf.slots}
    marks = [x for x in handed.values() if is_float(x) and (rule.costly or not x.shape)]
    if computed and not may_be_split(g):
        marks += [x for x in kept.values() if is_float(x) and x.ndim < g.ndim]
    for x in (x.ravel()[0] for x in marks if is_large(g)):
        turn = false_after(x) | (False if turn is None else turn)
    return leaf.slots | kept, handed, turn


@jax.jit
def tally(rule: Any, g: Array, old: Leaf, new: Leaf) -> dict[str, Array]:
    g = widen(g)
    return in_precision(rule, g.dtype).tally(g, _opened(old, g), _opened(new, g))


@jax.jit(static_argnames="final")
def direction(rule: Any, g: Array, leaf: Leaf, final: bool) -> Array:
    g = widen(g)
    result = in_precision(rule, g.dtype).direction(g, _opened(leaf, g, fresh=final))
    result = result if any(explicit_spec(result)) else sharded_like(result, g)
    return cast(_checked(result, g.shape[rule.per_example :], rule, "the direction"), g.dtype)


def check_part(rule: Any, g: Array, leaf: Leaf, own: dict[str, Any], i: int, scope: Scope) -> None:
    """Refuses a shard, or a sparse gradient's rows, if the rule's maths needs the whole leaf.

    `own` is the part of `leaf.others` that belongs to this leaf.
    """
    if i not in scope.rows and not any(scope.shards.are_parts([i])):
        return

    def step(g: Array, slots: Any, own: Any, param: Any) -> tuple[dict[str, Any], Any, Array]:
        old = new = dataclasses.replace(leaf, slots=slots, others=leaf.others | own, param=param)
        if rule.accumulates:
            slots, handed, _ = accumulate(rule, g, old)
            new = dataclasses.replace(old, slots=slots, others=old.others | handed)
        return new.slots, tally(rule, g, old, new), direction(rule, g, new, False)

    def by_rows(*parts: Any) -> Any:
        # A number that is only recorded may as well come from the rows.
        slots, _, output = step(*parts)
        return [x for x in slots.values() if x is not None and x.shape], output

    parts = g, scope.on_leaf(i, first_values.eval_shape, rule, g), own, leaf.param
    flags = jax.tree.map(lambda x: x.ndim > 0 or g.ndim == 0, parts)
    if i in scope.rows and mixes(by_rows, parts, flags):
        raise NeedsDense([i])
    if any(scope.shards.are_parts([i])) and scope.on_leaf(i, mixes, step, parts, flags):
        scope.refuse_shards(rule.name, [i])
