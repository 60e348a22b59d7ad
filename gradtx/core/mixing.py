"""Whether a function mixes the elements of an array of which it sees only a part.

Such a part is a shard, or the rows that a sparse gradient names. The answer is read from the traced
program, so it holds for users' rules and for other libraries' links too.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

_ELEMENTWISE_NAMES = """
abs acos acosh add and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil
clamp complex conj convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor
fma ge gt imag integer_pow is_finite le log log1p log2 logistic lt max min mul ne neg nextafter not
optimization_barrier or pow pvary real reduce_precision rem reread reshard round rsqrt select_n
sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
stage stop_gradient sub tan tanh xor"""
_ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())
_COLLECTIVES = "psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant"
_CALLS = "jit", "cond", "remat2", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"


class _Kind(enum.IntEnum):
    WHOLE = enum.auto()  # what one device would compute
    PART = enum.auto()  # a part of that
    MIXED = enum.auto()  # neither, until the parts are added up


def mixes(function: Callable[..., Any], arguments: Sequence[Any], are_parts: Sequence[Any]) -> bool:
    """Whether any result of `function(*arguments)` would differ if the parts were whole.

    `are_parts` is a tree of bools that is a prefix of the arguments.
    """
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    flags = jax.tree.leaves(jax.tree.broadcast(list(are_parts), list(arguments)))
    shapes = {var.aval.shape for var, flag in zip(jaxpr.invars, flags, strict=True) if flag}
    kinds = [_Kind.PART if flag else _Kind.WHOLE for flag in flags]
    return _Kind.MIXED in _results(jaxpr, kinds, shapes - {()})


def _results(jaxpr: Any, kinds: Sequence[_Kind], shapes: set[Any]) -> list[_Kind]:
    known = dict(zip(jaxpr.invars, kinds, strict=True))

    def read(var: Any) -> _Kind:
        return _Kind.WHOLE if isinstance(var, Literal) else known.get(var, _Kind.WHOLE)

    for eqn in jaxpr.eqns:
        known |= zip(eqn.outvars, _outputs(eqn, list(map(read, eqn.invars)), shapes), strict=True)
    return list(map(read, jaxpr.outvars))


def _outputs(eqn: Any, kinds: list[_Kind], shapes: set[Any]) -> Sequence[_Kind]:
    name, worst = eqn.primitive.name, max(kinds, default=_Kind.WHOLE)
    if worst is _Kind.WHOLE or name in _COLLECTIVES:
        return [_Kind.WHOLE] * len(eqn.outvars)
    if eqn.params.get("name") == "false_after":  # which only orders the work
        return [_Kind.WHOLE]
    inner: list[Any] = list(jaxprs_in_params(eqn.params))
    if name in _CALLS:
        choice = kinds.pop(0) if name == "cond" else _Kind.WHOLE
        results = [_results(jaxpr, kinds, shapes) for jaxpr in inner]
        return [max(choice, *each) for each in zip(*results, strict=True)]
    if name == "scan" and all(
        [v.aval.shape for v in outer] == [v.aval.shape for v in own]
        for outer, own in ((eqn.invars, inner[0].invars), (eqn.outvars, inner[0].outvars))
    ):
        return _after_loop(inner[0], kinds, shapes)
    parts = [v for v, kind in zip(eqn.invars, kinds, strict=True) if kind is not _Kind.WHOLE]
    is_safe = name in _ELEMENTWISE or _keeps_parts(
        [v.aval.shape for v in parts + list(eqn.outvars)], shapes
    )
    is_safe |= name == "broadcast_in_dim" and not parts[0].aval.shape
    return [worst if is_safe else _Kind.MIXED] * len(eqn.outvars)


def _after_loop(body: Any, kinds: list[_Kind], shapes: set[Any]) -> list[_Kind]:
    """The kinds of a loop's results, if it only has constants and a carry."""
    first = len(kinds) - len(body.outvars)
    carry = kinds[first:]
    while True:
        after = _results(body, kinds[:first] + carry, shapes)
        if carry == (carry := list(map(max, carry, after))):
            return carry


def _keeps_parts(involved: list[tuple[int, ...]], shapes: set[Any]) -> bool:
    """Whether an operation only adds, changes or removes axes in front of a part's own."""
    return any(
        all(shape[-len(own) :] == own for shape in involved)
        and any(len(shape) > len(own) for shape in involved)
        for own in shapes
    )
