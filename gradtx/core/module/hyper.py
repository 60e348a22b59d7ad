"""Hyperparameters: the forms that they take, and their values at a given step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from gradtx.core.module.base import Module, data
from gradtx.numerics import total_weight

Hyper = Any
"""A number, an array, a schedule, or a tree of those that is a prefix of the params."""


class Schedule(Module):
    """A function of the number of updates made so far, whose own numbers are pytree leaves."""

    def __call__(self, count: ArrayLike) -> Array:
        return jnp.asarray(self.at(jnp.asarray(count, float)))

    def at(self, step: Array) -> ArrayLike:
        """The value after `step` updates. `step` is a float."""
        raise NotImplementedError(f"{self.name} must define at(step).")

    def levels(self) -> tuple[ArrayLike, ...]:
        """Values that the schedule takes, to be checked against a hyperparameter's range."""
        return ()


class FunctionSchedule(Schedule):
    """A plain function, in the place of a schedule."""

    function: Any = data(convert=lambda f: f if isinstance(f, Partial) else Partial(f))

    def __call__(self, count: ArrayLike) -> Array:
        return jnp.asarray(self.function(count))

    def __repr__(self) -> str:
        return repr(self.function.func)


class Decay(Module):
    """The decay β of a moving average, held as `rate` = 1 − β to keep its digits near 1."""

    rate: Array = data()
    weight: Array = data(None)
    """1 − βᵗ: the weight that an average which starts at 0 has gathered, this step included."""
    previous_weight: Array = data(None)
    """1 − βᵗ⁻¹."""

    @property
    def value(self) -> Array:
        """β itself."""
        return 1 - self.rate

    def average(self, old: Array, new: Array) -> Array:
        """β·old + (1 − β)·new."""
        return self.value * old + self.rate * new

    def look_ahead(self, average: Array, new: Array) -> Array:
        """The debiased average as it would be after one more step on `new` (Dozat, 2016)."""
        next_weight = self.weight + self.rate * (1 - self.weight)
        return self.average((1 / next_weight) * average, self.debias(new))

    def debias(self, average: Array) -> Array:
        """A moving average, corrected for having started at 0."""
        return (1 / self.weight) * average

    @jax.jit
    def at_step(self, step: Array) -> "Decay":
        """The decay with its weights at step t, from 1."""
        rate = self.rate.astype(float)
        # A traced β just below 1 may have been rounded to 1, which would leave no weight at all.
        rate += jnp.where(rate == 0, float(jnp.finfo(self.rate.dtype).eps) / 4, 0)
        return Decay(rate, total_weight(rate, step), total_weight(rate, step - 1))


def is_setting(node: Any) -> bool:
    """Whether a node of a hyperparameter's tree is one value, though it has leaves of its own."""
    return isinstance(node, Schedule | Decay | Partial)


def hyper_fields(module: Module) -> dict[str, Hyper]:
    """The hyperparameters that a module holds."""
    return {k: value for k in module._hyper_fields if (value := vars(module)[k]) is not None}


def has_functions(value: Any) -> bool:
    """Whether a plain function stands in the place of a schedule, anywhere in a pytree."""
    nodes = jax.tree.leaves(value, lambda x: isinstance(x, FunctionSchedule))
    return any(isinstance(x, FunctionSchedule) for x in nodes)


def map_settings(function: Callable[[Any], Any], value: Hyper) -> Hyper:
    """Applies `function` to each number, array and schedule of a hyperparameter."""
    return jax.tree.map(function, value, is_leaf=is_setting)


def value_at(value: Hyper, count: ArrayLike) -> Hyper:
    """A hyperparameter with its schedules read at `count`."""
    return map_settings(lambda x: x(count) if isinstance(x, Schedule) else x, value)


def as_schedule(function: Callable[[Any], Any]) -> Schedule:
    """Any function of the count, as a schedule."""
    if not callable(function):
        raise ValueError(f"must be a function of the step count, got {function!r}.")
    return function if isinstance(function, Schedule) else FunctionSchedule(function)


def as_decay(x: Any) -> Any:
    """A number as a `Decay`. Python floats are subtracted from 1 in float64."""
    return x if is_setting(x) else Decay(1 - x)
