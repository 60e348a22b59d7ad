"""Whether a function mixes the elements of an array of which it sees only a part.

Such a part is a shard, the rows that a sparse gradient names, or one half of a complex leaf. The
answer is read from the traced program. It only ever leads to an error, and never to other numbers.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from gradtx.backend.lowering import extend

_ELEMENTWISE_NAMES = """
abs acos acosh add and asin asinh atan atan2 atanh batched bessel_i0e bessel_i1e
bitcast_convert_type cbrt ceil clamp complex conj convert_element_type copy cos cosh digamma div eq
erf erf_inv erfc exp exp2 expm1 floor fma ge gt igamma igammac imag integer_pow is_finite le lgamma
log log1p log2 logistic lt max min mul ne neg nextafter not optimization_barrier or polygamma pow
pvary real reduce_precision rem reread reshard round rsqrt select_n separate sharding_constraint
shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stage stop_gradient
sub tan tanh xor zeta"""
_ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())
_MIXING = "cum", "dot_general", "fft", "gather", "rev", "scatter", "sort", "transpose"
_COLLECTIVES = "psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant"
_CALLS = "jit", "cond", "remat2", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"


class _Kind(enum.IntEnum):
    WHOLE = enum.auto()  # what one device would compute
    PART = enum.auto()  # a part of that
    MIXED = enum.auto()  # neither, until the parts are added up


def mixes(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    are_parts: Sequence[Any],
    declared_elementwise: bool = False,
) -> bool:
    """Whether any result of `function(*arguments)` would differ if the parts were whole.

    `are_parts` is a tree of bools that is a prefix of the arguments. An unknown operation counts
    as mixing, unless it keeps its shapes and the function is `declared_elementwise`.
    """
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    flags = jax.tree.leaves(jax.tree.broadcast(list(are_parts), list(arguments)))
    shapes = {var.aval.shape for var, flag in zip(jaxpr.invars, flags, strict=True) if flag}
    kinds = [_Kind.PART if flag else _Kind.WHOLE for flag in flags]
    return _Kind.MIXED in _Reader(shapes - {()}, declared_elementwise).results(jaxpr, kinds)


def reads_its_argument(function: Callable[[Any], Any], x: Any) -> bool:
    """Whether any result of `function(x)` is computed from the array x."""
    jaxpr = jax.make_jaxpr(function)(x).jaxpr
    return any(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1])


class _Reader(NamedTuple):
    shapes: set[tuple[int, ...]]
    """Those of the parts."""
    declared_elementwise: bool

    def results(self, jaxpr: Any, kinds: Sequence[_Kind]) -> list[_Kind]:
        known = dict(zip(jaxpr.invars, kinds, strict=True))

        def read(var: Any) -> _Kind:
            return (
                _Kind.WHOLE
                if isinstance(var, extend().core.Literal)
                else known.get(var, _Kind.WHOLE)
            )

        for eqn in jaxpr.eqns:
            known |= zip(eqn.outvars, self.outputs(eqn, list(map(read, eqn.invars))), strict=True)
        return list(map(read, jaxpr.outvars))

    def outputs(self, eqn: Any, kinds: list[_Kind]) -> Sequence[_Kind]:
        name, worst = eqn.primitive.name, max(kinds, default=_Kind.WHOLE)
        if worst is _Kind.WHOLE or name in _COLLECTIVES:
            return [_Kind.WHOLE] * len(eqn.outvars)
        if eqn.params.get("name") == "false_after":  # which only orders the work
            return [_Kind.WHOLE]
        inner: list[Any] = list(extend().core.jaxprs_in_params(eqn.params))
        if name in _CALLS:
            choice = kinds.pop(0) if name == "cond" else _Kind.WHOLE
            results = [self.results(jaxpr, kinds) for jaxpr in inner]
            return [max(choice, *each) for each in zip(*results, strict=True)]
        if name == "scan" and all(
            [v.aval.shape for v in outer] == [v.aval.shape for v in own]
            for outer, own in ((eqn.invars, inner[0].invars), (eqn.outvars, inner[0].outvars))
        ):
            return self.after_loop(inner[0], kinds)
        parts = [v for v, kind in zip(eqn.invars, kinds, strict=True) if kind is not _Kind.WHOLE]
        involved = [v.aval.shape for v in parts + list(eqn.outvars)]
        is_safe = name in _ELEMENTWISE or self.keeps_parts(involved)
        is_safe |= name == "broadcast_in_dim" and not involved[0]
        if self.declared_elementwise and not name.startswith(_MIXING):
            is_safe |= len(set(involved)) == 1
        return [worst if is_safe else _Kind.MIXED] * len(eqn.outvars)

    def after_loop(self, body: Any, kinds: list[_Kind]) -> list[_Kind]:
        """The kinds of a loop's results, if it only has constants and a carry."""
        first = len(kinds) - len(body.outvars)
        carry = kinds[first:]
        while True:
            after = self.results(body, kinds[:first] + carry)
            if carry == (carry := list(map(max, carry, after))):
                return carry

    def keeps_parts(self, involved: list[tuple[int, ...]]) -> bool:
        """Whether an operation only adds, changes or removes axes in front of a part's own."""
        return any(
            all(shape[-len(own) :] == own for shape in involved)
            and any(len(shape) > len(own) for shape in involved)
            for own in self.shapes
        )
