"""`jax.jit` for arguments that mix arrays with other things."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

_TRACEABLE = (jax.Array, jax.core.Tracer, np.ndarray, np.generic, float, int, complex)


class _Constant:
    """A leaf that is no array, as part of a compiled function's cache key."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = type(value), value if isinstance(value, Hashable) else id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self._key == other._key


def _is_traceable(kind: type) -> bool:
    return issubclass(kind, _TRACEABLE) and not issubclass(kind, bool | str)


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """Traces numbers and arrays, and holds other leaves (functions, strings, flags) constant."""

    def run(treedef: Any, constants: tuple[tuple[int, _Constant], ...], leaves: list[Any]) -> T:
        for position, constant in constants:
            leaves[position] = constant.value
        return function(*treedef.unflatten(leaves))

    run.__name__ = run.__qualname__ = function.__name__
    jitted = jax.jit(run, static_argnums=(0, 1))

    def call(*args: Any) -> T:
        leaves, treedef = jax.tree.flatten(args)
        # Judging each type once is much faster than judging each leaf.
        fixed = {kind for kind in set(map(type, leaves)) if not _is_traceable(kind)}
        constants = tuple((i, _Constant(x)) for i, x in enumerate(leaves) if type(x) in fixed)
        for position, _ in constants:
            leaves[position] = None
        return jitted(treedef, constants, leaves)

    return call
