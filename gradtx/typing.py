"""The types in gradtx's signatures, under optax's names where it has them."""

from collections.abc import Callable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Protocol,
    TypeAlias,
    TypeVar,
    dataclass_transform,
    runtime_checkable,
)

import numpy as np
from jax import Array
from typing_extensions import TypeAliasType

ArrayTree: TypeAlias = Any
Params: TypeAlias = Any
Updates: TypeAlias = Any
OptState: TypeAlias = Any
MaskOrFn: TypeAlias = Any

# These print by name in `help`.
Scalar = TypeAliasType("Scalar", float | Array | np.ndarray | np.number)
"""A number, or an array."""
ScalarOrSchedule = TypeAliasType(
    "ScalarOrSchedule",
    Scalar | Callable[[Any], Any] | Mapping[Any, Any] | list[Any] | tuple[Any, ...],
)
"""A number, an array, a schedule, or a tree of those that is a prefix of the params."""

TransformInitFn: TypeAlias = Callable[[Params], OptState]
TransformUpdateFn: TypeAlias = Callable[..., tuple[Updates, OptState]]
TransformUpdateExtraArgsFn: TypeAlias = TransformUpdateFn
ConditionFn: TypeAlias = Callable[..., Any]
ShouldSkipUpdateFunction: TypeAlias = Callable[..., tuple[Any, ArrayTree]]


class _HasInitAndUpdate(Protocol):
    @property
    def init(self) -> Callable[..., Any]: ...
    @property
    def update(self) -> Callable[..., Any]: ...


TransformationLike = TypeAliasType(
    "TransformationLike", _HasInitAndUpdate | tuple[TransformInitFn, TransformUpdateFn]
)
"""A transformation of gradtx's or optax's, or an `(init, update)` pair."""


@runtime_checkable
class StatefulSchedule(Protocol):
    """A schedule with a state of its own, for `inject_hyperparams`.

    `init()` returns the first state, `schedule(state, **extra)` the value, and
    `update(state, **extra)` the next state. `extra` holds the keyword arguments of the optimizer's
    `update`.
    """

    def init(self) -> Any: ...
    def update(self, state: Any, **extra_args: Any) -> Any: ...
    def __call__(self, state: Any, **extra_args: Any) -> Any: ...


if TYPE_CHECKING:
    Given = TypeVar("Given")
    Held = TypeVar("Held")

    class Converted(Generic[Given, Held]):
        """A field whose constructor argument has one type, and whose value has another."""

        def __get__(self, module: object, owner: Any = None) -> Held: ...
        def __set__(self, module: object, value: Given) -> None: ...

    @runtime_checkable
    @dataclass_transform(eq_default=False)
    class Schedule(Protocol):
        """As an annotation, `gradtx.Schedule` takes any function of the step count."""

        def __call__(self, count: Any, /) -> Any:
            return count

    Hyper: TypeAlias = Converted[ScalarOrSchedule | None, Any]
    Number: TypeAlias = Converted[Scalar | None, Any]
else:
    Hyper, Number = ScalarOrSchedule, Scalar
