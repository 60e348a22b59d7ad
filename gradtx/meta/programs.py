"""Telling whether two traces are the same program, so that it is compiled once."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from gradtx.pytrees import PyTree

_JAX_SOURCE = os.path.dirname(jax.__file__) + os.sep
_META_SOURCE = os.path.dirname(__file__) + os.sep
_OWN_SOURCE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Program:
    """A jaxpr that equals another if they compute the same, derivatives included."""

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr

    @functools.cached_property
    def _key(self) -> Hashable:
        return _jaxpr_key(self.jaxpr)

    @functools.cached_property
    def callbacks(self) -> list[Any]:
        return [e for e in equations(self.jaxpr) if "callback" in e.primitive.name and e.outvars]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)

    @property
    def digest(self) -> str:
        """The same in every process. It knows a Python function by its name only."""
        return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", repr(self._key)).encode()).hexdigest()


def compiled_once(function: Callable[..., Any], *constants: Hashable) -> Callable[..., Any]:
    """`function` with its first arguments given, jitted. Recent programs are kept."""
    return lambda *args: _jitted(function, constants, jax.tree.structure(args))(*args)


@functools.lru_cache(16)
def _jitted(function: Callable[..., Any], constants: tuple[Hashable, ...], _: PyTree) -> Any:
    # A function for each program, so that JAX frees what it compiled when this cache does.
    return jax.jit(lambda *args: function(*constants, *args))


def equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def has_foreign_rule(equation: Any) -> bool:
    """Whether it has a derivative rule from outside JAX, which need not be a true one."""
    if not equation.primitive.name.startswith("custom_jvp"):
        # JAX's own reverse rules wrap users' (`custom_gradient`) or bar forward mode (`odeint`).
        return equation.primitive.name.startswith("custom_vjp")
    return not all(name.startswith(_JAX_SOURCE) for name in _source_files(equation))


def _source_files(equation: Any) -> list[str]:
    """Where a `custom_jvp`'s function and rule are written, or "" if that is unknown."""
    body, rule = equation.params["call_jaxpr"], equation.params["jvp_jaxpr_fun"]
    body = getattr(body, "jaxpr", body)
    files = [x.debug_info.func_filename or "" for x in (body, rule)]
    # `defjvps` hides anyone's rule inside a function of JAX's.
    is_hidden = files[1].endswith("custom_derivatives.py") and (
        body.debug_info.func_name not in ("relu", "relu6", "log1mexp", "logit")
        or any(e.primitive is equation.primitive for e in equations(body))
    )
    return [""] if is_hidden else files


def _jaxpr_key(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def of(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, _value_key(np.asarray(atom.val))
        return (
            numbers[atom]
            if atom in numbers
            else (numbers.setdefault(atom, len(numbers)), atom.aval)
        )

    def of_equation(e: Any) -> Hashable:
        atoms = tuple(map(of, [*e.invars, *e.outvars]))
        return e.primitive, atoms, _value_key(_parameters(e)), repr(e.ctx)

    inputs = tuple(map(of, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(of_equation, jaxpr.eqns)), tuple(map(of, jaxpr.outvars))


def _parameters(equation: Any) -> dict[str, Any]:
    """Each trace wraps a derivative rule anew. JAX's and the optimizers' close over nothing."""
    is_custom = equation.primitive.name.startswith("custom_jvp")
    if is_custom and all(
        name.startswith((_JAX_SOURCE, _OWN_SOURCE)) and not name.startswith(_META_SOURCE)
        for name in _source_files(equation)
    ):
        rule = equation.params["jvp_jaxpr_fun"].debug_info.func_name
        return equation.params | {"jvp_jaxpr_fun": rule}
    return equation.params


def _value_key(x: Any) -> Hashable:
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        return _jaxpr_key(getattr(x, "jaxpr", x)), _value_key(list(getattr(x, "consts", ())))
    if isinstance(x, dict):
        return tuple((name, _value_key(x[name])) for name in sorted(x))
    if isinstance(x, tuple | list):
        return tuple(map(_value_key, x))
    if isinstance(x, frozenset):
        return tuple(sorted(x, key=repr))
    if isinstance(x, jax.Array | np.ndarray):
        return str(x.dtype), x.shape, checksum(x)
    return x


def checksum(x: Any) -> str:
    """Of an array's elements."""
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    elements = np.asarray(jax.random.key_data(x) if is_key else x)
    return hashlib.blake2b(elements.tobytes(), digest_size=16).hexdigest()
