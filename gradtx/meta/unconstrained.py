"""An optimizer whose only leaves are chosen hyperparameters, on a scale with no edges."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.combinators.hyperparameters import get_hyperparameter, hyperparameters
from gradtx.core.module.base import Module, data, required, stable_method, static
from gradtx.core.module.fields import Range
from gradtx.core.module.hyper import Schedule, is_setting, with_arrays
from gradtx.core.state import State
from gradtx.core.transformation import GradientTransformation
from gradtx.core.trees.leaves import Constant
from gradtx.pytrees import PyTree, flatten


class _Scale(NamedTuple):
    """A map from all real numbers into an interval: a sigmoid, an exponential, or neither."""

    low: float
    high: float

    def constrain(self, x: Any) -> Array:
        x = jnp.asarray(x)
        if self == (-math.inf, math.inf):
            return x
        kind = jnp.finfo(x.dtype)
        # The clips keep rounding from reaching an edge, such as a decay of 1.
        x = jnp.clip(x, math.log(kind.tiny) / 2, math.log(kind.max) / 2)
        if math.isfinite(self.high - self.low):
            return self.low + (self.high - self.low) * jnp.minimum(jax.nn.sigmoid(x), 1 - kind.eps)
        return self.low + jnp.exp(x) if math.isfinite(self.low) else self.high - jnp.exp(x)

    def release(self, value: Any) -> Array:
        # On the host, a decay near 1 keeps its digits.
        xp: Any = jnp if isinstance(value, jax.core.Tracer) else np
        distances = value - self.low, self.high - value
        logs = [xp.log(d) for d, edge in zip(distances, self, strict=True) if math.isfinite(edge)]
        free = logs[0] - logs[1] if len(logs) == 2 else logs[0] if logs else value
        return jnp.asarray(free, jnp.result_type(value))

    def has_inside(self, value: Any) -> bool:
        traced = isinstance(value, jax.core.Tracer)
        return traced or bool(np.all((self.low < value) & (value < self.high)))


class Learnable(Module):
    """What `learnable` returns. Like the optimizer inside, it has `init` and `update`.

    Args:
        free: The learned hyperparameters as unconstrained numbers, by name. They are its only
            leaves.
        places: Where each of them belongs in the optimizer, and how it is mapped to its range.
        fixed: The optimizer's other leaves.
        treedef: The optimizer's structure.
    """

    free: dict[str, list[Array]] = required(data())
    """Each chosen hyperparameter's numbers, unconstrained."""
    places: tuple[tuple[str, tuple[tuple[int, _Scale], ...]], ...] = required(static())
    """For each of those numbers, its position among the optimizer's leaves and its scale."""
    fixed: tuple[Constant, ...] = required(static())
    treedef: Any = required(static())

    @property
    def optimizer(self) -> GradientTransformation:
        """The optimizer with the present values."""
        leaves = [leaf.value for leaf in self.fixed]
        for name, places in self.places:
            for x, (position, scale) in zip(self.free[name], places, strict=True):
                leaves[position] = scale.constrain(x)
        return self.treedef.unflatten(leaves)

    @property
    def values(self) -> dict[str, Any]:
        """The chosen hyperparameters' present values, by name."""
        return {name: _select(self.optimizer, name) for name in self.free}

    @stable_method
    def init(self, params: PyTree) -> State:
        return self.optimizer.init(params)

    @stable_method
    def update(self, *args: Any, **extra: Any) -> tuple[PyTree, State]:
        return self.optimizer.update(*args, **extra)

    def __repr__(self) -> str:
        return f"learnable({self.free!r})"


def learnable(tx: GradientTransformation, *names: str) -> Learnable:
    """Makes a pytree of some hyperparameters of `tx`, which no outer step can make invalid.

    A positive number is held as its logarithm, and one between two bounds as a logit.

    Args:
        tx: The optimizer, with the values to start from.
        *names: Names that `get_hyperparameter` takes, or those of a custom rule's `data` fields.
            Of a schedule, the values that it passes through are learned, apart from those at an
            edge, such as a warm-up's 0. `"learning_rate.warmup_steps"` picks one of its fields.

    Returns:
        A `Learnable`, which stands in for `tx` in this package. Its `values` and `optimizer` give
        the present numbers.

    Examples:
        >>> tx = gradtx.meta.learnable(gradtx.adam(0.1), "learning_rate", "b1")
        >>> far = jax.tree.map(lambda x: x + 100, tx)
        >>> bool(0.999 < far.values["b1"] < 1)
        True
    """
    if not isinstance(tx, GradientTransformation):
        raise TypeError(f"learnable: only gradtx's optimizers show their numbers, got {tx!r}.")
    if not names:
        raise ValueError(f"learnable: name what to learn, from {list(hyperparameters(tx))}.")
    leaves, treedef = flatten(with_arrays(tx))
    # Each leaf is replaced by a number that tells its position, wherever it turns up.
    tagged = treedef.unflatten(map(_Tag, range(len(leaves))))
    ranges = _ranges(tagged, Range())
    places: dict[str, tuple[tuple[int, _Scale], ...]] = {}
    for name in names:
        places[name] = _places(name, _select(tagged, name), leaves, ranges)
    chosen = [i for group in places.values() for i, _ in group]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"learnable: some of {list(names)} name the same number.")
    free = {k: [scale.release(leaves[i]) for i, scale in group] for k, group in places.items()}
    fixed = tuple(Constant(None if i in chosen else x) for i, x in enumerate(leaves))
    return Learnable(free, tuple(places.items()), fixed, treedef)


class _Tag(int):
    """A leaf's position. Arithmetic on it gives a plain number."""


def _select(tx: GradientTransformation, name: str) -> Any:
    head, *fields = name.split(".")
    # A field that is declared with `data` has no other metadata, such as a range.
    data_fields = [
        getattr(link, field.name)
        for link in tx.walk()
        for field in link._declared.values()
        if field.name == head and field.metadata.keys() == {"static", "convert"}
    ]
    value = data_fields[0] if len(data_fields) == 1 else get_hyperparameter(tx, head)
    for field in fields:
        if not isinstance(value, Schedule) or field not in value._leaf_fields:
            choices = list(getattr(value, "_leaf_fields", ()))
            raise ValueError(f"learnable: {head} has no field {field!r}. It has {choices}.")
        value = getattr(value, field)
    return value


def _levels(setting: Any) -> list[_Tag]:
    """The leaves that are values of the hyperparameter, unlike a schedule's lengths."""
    if not isinstance(setting, Schedule) or not setting.levels():
        return jax.tree.leaves(setting)
    return [level for level in jax.tree.leaves(setting.levels()) if isinstance(level, _Tag)]


def _ranges(tree: PyTree, allowed: Range) -> dict[int, Range]:
    """The range of each leaf of a tagged tree that stands where `allowed` holds."""
    ranges: dict[int, Range] = {}
    for node in jax.tree.leaves(tree, lambda x: isinstance(x, Module)):
        if not isinstance(node, Module):
            ranges[node] = allowed
            continue
        for field in node._declared.values():
            if not field.metadata["static"]:
                ranges |= _ranges(getattr(node, field.name), field.metadata.get("range", Range()))
        if isinstance(node, Schedule) and node.levels():
            ranges |= dict.fromkeys(_levels(node), allowed)
    return ranges


def _places(
    name: str, selected: Any, leaves: list[Any], ranges: dict[int, Range]
) -> tuple[tuple[int, _Scale], ...]:
    places = []
    for setting in jax.tree.leaves(selected, is_setting):
        for i in _levels(setting):
            if ranges[i].whole:
                raise ValueError(f"learnable: {name} is a whole number, so it has no gradient.")
            scale = _Scale(ranges[i].at_least, min(ranges[i].at_most, ranges[i].below))
            if scale.has_inside(leaves[i]):
                places.append((int(i), scale))
            elif not isinstance(setting, Schedule):
                raise ValueError(
                    f"learnable: {name} is {leaves[i]}, at the edge of its range, where no "
                    "unconstrained number leads. Start it a little way inside."
                )
    if not places:
        raise ValueError(
            f"learnable: {name} holds no number to learn. A schedule must be a gradtx.Schedule, "
            "since a plain function hides its numbers."
        )
    return tuple(places)
