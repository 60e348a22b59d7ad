"""Calling one function on many leaves, in a program that stays short.

With a call for each leaf, XLA would have to inline them all, and then find that their scalar
arithmetic is the same. Here that is done once, and like leaves share a call.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Literal

Key = TypeVar("Key")
T = TypeVar("T")

_BATCH_LENGTH = 8
_FEWEST_ALIKE = 16
"""With fewer leaves of one type, batches cost more time to trace than they save."""


def batched(items: list[T]) -> list[list[T]]:
    return [items[n : n + _BATCH_LENGTH] for n in range(0, len(items), _BATCH_LENGTH)]


def call_each(jitted: Any, calls: Mapping[Key, tuple[Any, ...]], **static: Any) -> dict[Key, Any]:
    """`{key: jitted(*arguments, **static) for key, arguments in calls.items()}`."""
    kinds: dict[Any, dict[Key, list[Any]]] = {}
    for key, arguments in calls.items():
        flat, treedef = jax.tree.flatten(arguments)
        kinds.setdefault((treedef, *map(jax.typeof, flat)), {})[key] = flat
    results: dict[Key, Any] = {}
    for alike in kinds.values():
        rows = list(alike.values())
        traced = len(rows) >= _FEWEST_ALIKE and jitted.trace(*calls[next(iter(alike))], **static)
        # A function that closes over traced values has more inputs than arguments.
        if traced and len(traced.jaxpr.in_avals) == len(rows[0]):
            outputs = map(traced.out_tree.unflatten, _in_batches(traced.jaxpr, rows))
            results.update(zip(alike, outputs, strict=True))
    return {k: results[k] if k in results else jitted(*x, **static) for k, x in calls.items()}


def _in_batches(program: Any, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """The program's results for each row of arguments."""
    is_common = tuple(all(x is column[0] for x in column) for column in zip(*rows, strict=True))
    scalars, batch = _split(program, is_common)
    common = scalars(*(x for x, flag in zip(rows[0], is_common, strict=True) if flag))
    own = [[x for x, flag in zip(row, is_common, strict=True) if not flag] for row in rows]
    return [result for some in batched(own) for result in batch(common, some)]


@functools.lru_cache(1024)
def _split(program: Any, is_common: tuple[bool, ...]) -> tuple[Any, Any]:
    """The program as two functions: the scalar arithmetic on common arguments, and the rest."""
    jaxpr = program.jaxpr
    common = [var for var, flag in zip(jaxpr.invars, is_common, strict=True) if flag]
    known, once, each = dict.fromkeys(common), [], []
    for eqn in jaxpr.eqns:
        is_known = all(isinstance(var, Literal) or var in known for var in eqn.invars)
        if is_known and not eqn.effects and not any(var.aval.shape for var in eqn.outvars):
            once.append(eqn)
            known |= dict.fromkeys(eqn.outvars)
        else:
            each.append(eqn)
    read = [*jaxpr.outvars, *(var for eqn in each for var in eqn.invars)]
    handed = list(dict.fromkeys(v for v in read if not isinstance(v, Literal) and v in known))
    own = [var for var in jaxpr.invars if var not in known]

    def function(**fields: Any) -> Any:
        part = jaxpr.replace(**fields)
        return jax.jit(lambda *xs: jax.core.eval_jaxpr(part, program.consts, *xs), inline=True)

    rest = function(invars=handed + own, eqns=each)

    @jax.jit
    def batch(handed: Sequence[Any], rows: Sequence[Sequence[Any]]) -> list[Any]:
        return [rest(*handed, *row) for row in rows]

    return function(invars=common, outvars=handed, eqns=once), batch
