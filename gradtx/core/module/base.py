"""Immutable dataclasses that are pytrees, and compare, hash and print by value."""

import dataclasses
import re
import types
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, TypeVar, cast, dataclass_transform

import jax
import numpy as np

Converter = Callable[[Any], Any]
Function = TypeVar("Function", bound=Callable[..., Any])


class FieldError(ValueError):
    """A constructor's argument is unusable. An optimizer restates it under its own names."""

    def __init__(self, owner: str, field: str, problem: str) -> None:
        super().__init__(owner, field, problem)
        self.owner, self.field, self.problem = owner, field, problem

    def __str__(self) -> str:
        return f"{self.owner}: {self.field} {self.problem}"


def static(default: Any = dataclasses.MISSING, *, convert: Converter | None = None) -> Any:
    """Declares a field that is no pytree leaf: a flag, a dtype or a function."""
    return dataclasses.field(default=default, metadata={"static": True, "convert": convert})


def data(default: Any = dataclasses.MISSING, *, convert: Converter | None = None) -> Any:
    """Declares a field that holds any pytree, and is handed to the maths as it is."""
    return dataclasses.field(default=default, metadata={"static": False, "convert": convert})


@dataclass_transform(frozen_default=True, eq_default=False)
class Module:
    """Base class. A field's `convert` checks and tidies its argument, or raises `ValueError`."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _leaf_fields: ClassVar[tuple[str, ...]]
    _static_fields: ClassVar[tuple[str, ...]]
    _hyper_fields: ClassVar[tuple[str, ...]]
    _decay_fields: ClassVar[tuple[str, ...]]
    _class_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))
        for field in fields:
            if "static" not in field.metadata:
                raise TypeError(
                    f"{cls.__name__}: declare the field {field.name!r} with gradtx.hyper(), "
                    "gradtx.decay_rate(), gradtx.static() or gradtx.data()."
                )
            if _hides_an_attribute(cls, field):
                raise TypeError(
                    f"{cls.__name__}: its base class uses the name {field.name!r}, so rename that "
                    "field."
                )
        cls._class_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        cls._hyper_fields = tuple(f.name for f in fields if "hyper" in f.metadata)
        cls._decay_fields = tuple(f.name for f in fields if "decay" in f.metadata)
        cls._leaf_fields = tuple(f.name for f in fields if not f.metadata["static"])
        cls._static_fields = tuple(f.name for f in fields if f.metadata["static"])
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if convert := field.metadata["convert"]:
                try:
                    vars(self)[field.name] = convert(getattr(self, field.name))
                except ValueError as error:
                    raise FieldError(self.name, field.name, str(error)) from None

    @property
    def name(self) -> str:
        """The class's name in snake case. It heads error messages and keys the state."""
        return self._class_name

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        values = vars(self)
        return [values[f] for f in self._leaf_fields], tuple(values[f] for f in self._static_fields)

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, statics = self._flatten()
        keys = map(jax.tree_util.GetAttrKey, self._leaf_fields)
        return list(zip(keys, children, strict=True)), statics

    @classmethod
    def _unflatten(cls, statics: tuple[Any, ...], children: Iterable[Any]) -> Self:
        # No checks: JAX fills the leaves with gradients, axis numbers and placeholders.
        module = object.__new__(cls)
        names = cls._leaf_fields + cls._static_fields
        vars(module).update(zip(names, (*children, *statics), strict=True))
        return module

    def _with(self, **fields: Any) -> Self:
        """A copy with some fields changed and nothing checked."""
        module = object.__new__(type(self))
        vars(module).update({f: vars(self)[f] for f in self._leaf_fields + self._static_fields})
        vars(module).update(fields)
        return module

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._with())

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        my_shape: Any
        (mine, my_shape), (theirs, their_shape) = map(jax.tree.flatten, (self, other))
        return my_shape == their_shape and all(map(_same_leaf, mine, theirs))

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))

    def __repr__(self) -> str:
        values = (
            (field.name, getattr(self, field.name))
            for field in dataclasses.fields(self)
            if field.repr
        )
        shown = [f"{k}={v!r}" for k, v in values if v is not None and v is not False]
        return f"{self.name}({', '.join(shown)})"


def _hides_an_attribute(cls: type, field: dataclasses.Field[Any]) -> bool:
    bases = [base for base in cls.__mro__[1:-1] if base is not Module and issubclass(base, Module)]
    is_inherited = any(field.name in base._leaf_fields + base._static_fields for base in bases)
    sets_a_trait = field.metadata["static"] and field.name in ("returns", "needs_params", "costly")
    return not (is_inherited or sets_a_trait) and any(
        field.name in vars(b) for b in (*bases, Module)
    )


class _StableMethod:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __get__(self, module: Any, owner: type) -> Any:
        if module is None:
            return self._function
        bound = types.MethodType(self._function, module)
        # Through `super()`, this would hide the subclass's own method.
        if getattr(type(module), bound.__name__) is self._function:
            vars(module)[bound.__name__] = bound
        return bound


def stable_method(function: Function) -> Function:
    """A method that is the same object at each access, so that `jax.jit` finds it in its cache."""
    return cast(Function, _StableMethod(function))


def _same_leaf(a: Any, b: Any) -> bool:
    traced = isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer)
    return a is b or (not traced and np.array_equal(a, b))
