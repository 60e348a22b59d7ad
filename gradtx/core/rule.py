"""Rules: the maths of one leaf, lifted to whole trees."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx.core.hyper import hyper_fields
from gradtx.core.layout import View
from gradtx.core.leaves import check_stored, fill_like, storage_dtype
from gradtx.core.link import Node
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation
from gradtx.numerics import cast, real_dtype, reread, widen, working_dtype


@dataclasses.dataclass(frozen=True)
class Slot:
    """An array that a rule keeps for each leaf, with the leaf's shape and sharding.

    Attributes:
        initial: What it is filled with, or a function from the parameter to its first value.
        real: Whether it is real even for a complex leaf, as a second moment is.
        dtype: The type to store it in. The default is the leaf's, and at least 32 bits.
    """

    initial: Any = 0.0
    real: bool = False
    dtype: DTypeLike | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Leaf:
    """What a rule's maths sees besides the gradient. Each slot is an attribute too."""

    slots: dict[str, Array]
    param: Any
    """The parameter, if the rule sets `needs_params`."""
    summary: Any
    """What the rule's `summarize` returned for this step."""
    extra: Mapping[str, Any]
    """The keyword arguments of `update` that the rule lists in `extra_args`."""
    step: Array
    """The number t of this step, from 1."""

    def __getattr__(self, slot: str) -> Array:
        if slot not in self.slots:
            raise AttributeError(f"The rule has no slot {slot!r}. It has {list(self.slots)}.")
        return self.slots[slot]


class Rule(GradientTransformation):
    """Base class of a transformation that is written as the maths of one leaf.

    Declare fields with `hyper`, `decay_rate`, `static` or `data`, and define `direction`. A rule
    with state also defines `slots` and `accumulate`. Inside those methods each hyperparameter is
    an array that holds this leaf's value at this step, and all arrays have at least 32 bits.

    >>> class sign_of_average(gradtx.Rule):
    ...     beta: gradtx.Hyper = gradtx.decay_rate(0.9)
    ...
    ...     def slots(self):
    ...         return {"mean": gradtx.Slot()}
    ...
    ...     def accumulate(self, g, leaf):
    ...         return {"mean": self.beta.average(leaf.mean, g)}
    ...
    ...     def direction(self, g, leaf):
    ...         return jnp.sign(leaf.mean)
    >>> tx = sign_of_average()
    >>> tx.update(-3.0, tx.init(0.0))[0]
    Array(-1., dtype=float32)
    """

    needs_params: ClassVar[bool] = False
    """Whether the maths reads `leaf.param`."""

    def slots(self) -> dict[str, Slot]:
        """The arrays to keep for each leaf, by name."""
        return {}

    def summarize(self, grads: list[Array]) -> Any:
        """Reduces all gradients to a few numbers, which each leaf sees as `leaf.summary`.

        These gradients may have 16 bits. The reductions in `gradtx.tree` widen them as they read.
        """
        return None

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        """The slots' new values, from the gradient and their old ones."""
        raise NotImplementedError(f"{self.name} has slots, so it must define accumulate(g, leaf).")

    def direction(self, g: Array, leaf: Leaf) -> Array:
        """The output, from the gradient and the slots' new values."""
        raise NotImplementedError(f"{self.name} must define direction(g, leaf).")

    @property
    def stateful(self) -> bool:
        return bool(self.slots())

    @property
    def tree_wide(self) -> bool:
        return type(self).summarize is not Rule.summarize

    def start(self, scope: Scope) -> Any:
        params = scope.require_params(self.name)
        rules = self._bind(params, scope)
        if not self.stateful:
            return None
        slots = {i: _start(rules[i], param) for i, param in params.items()}
        return {k: scope.layout.build({i: slots[i][k] for i in slots}) for k in self.slots()}

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        node = node._replace(note=self.summarize(list(grads.values())))
        if not self.stateful:
            return node
        views = self._views(node, scope)
        new = {i: _accumulate(*call) for i, call in self._calls(grads, views, node, scope)}
        own = {k: view.replace({i: new[i][k] for i in new}) for k, view in views.items()}
        return node._replace(own=own)

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        calls = self._calls(grads, self._views(node, scope), node, scope)
        return {i: _direction(*call, scope.final) for i, call in calls}

    def _views(self, node: Node, scope: Scope) -> dict[str, View]:
        stored, wanted = sorted(node.own or ()), sorted(self.slots())
        if stored != wanted:
            raise scope.error(f"the state of {self.name} holds {stored}, but it needs {wanted}.")
        return {k: scope.stored(node.own[k]) for k in wanted}

    def _bind(self, leaves: Leaves, scope: Scope) -> dict[int, Self]:
        """For each leaf, the rule with that leaf's hyperparameters at this step."""
        decays = hyper_fields(self, "decay")
        values = {
            name: (scope.decays if name in decays else scope.per_leaf)(value, name, leaves)
            for name, value in hyper_fields(self).items()
        }
        return {i: self._with(**{name: values[name][i] for name in values}) for i in leaves}

    def _calls(
        self, grads: Leaves, views: dict[str, View], node: Node, scope: Scope
    ) -> Iterator[tuple[int, tuple[Self, Array, Leaf]]]:
        params = scope.require_params(self.name) if self.needs_params else {}
        extra = {name: scope.extra[name] for name in self.extra_args}
        steps = scope.steps
        for i, rule in self._bind(grads, scope).items():
            slots = {k: check_stored(view[i], grads[i], i, scope) for k, view in views.items()}
            leaf = Leaf(slots, params.get(i), node.note, extra, steps[i])
            yield i, (rule, grads[i], leaf)


# The functions of one leaf are jitted, so that leaves of one shape are traced once.


def _in_precision(rule: Rule, dtype: DTypeLike) -> Rule:
    to_real: Callable[[Array], Array] = functools.partial(cast, dtype=real_dtype(dtype))
    return rule._with(**jax.tree.map(to_real, hyper_fields(rule)))


def _opened(leaf: Leaf, g: Array, fresh: bool = False) -> Leaf:
    def opened(x: Array) -> Array:
        x = reread(x) if fresh else x
        return cast(x, storage_dtype(x.dtype, real_dtype(g.dtype)))

    slots, param = jax.tree.map(opened, (leaf.slots, leaf.param))
    return dataclasses.replace(leaf, slots=slots, param=param)


def _checked(result: Array, g: Array, rule: Rule, what: str) -> Array:
    if jnp.shape(result) != g.shape:
        raise ValueError(f"{rule.name}: {what} has shape {jnp.shape(result)}, not {g.shape}.")
    return result


@jax.jit
def _start(rule: Rule, param: Array) -> dict[str, Array]:
    working = working_dtype(param.dtype)

    def first(slot: Slot) -> Array:
        value = slot.initial(widen(param)) if callable(slot.initial) else slot.initial
        dtype = storage_dtype(real_dtype(working) if slot.real else working, slot.dtype)
        return fill_like(param, value, dtype)

    return {name: first(slot) for name, slot in _in_precision(rule, working).slots().items()}


@jax.jit
def _accumulate(rule: Rule, g: Array, leaf: Leaf) -> dict[str, Array]:
    g = widen(g)
    new = _in_precision(rule, g.dtype).accumulate(g, _opened(leaf, g))
    if sorted(new) != sorted(leaf.slots):
        raise ValueError(f"{rule.name}: accumulate returned {list(new)}, not {list(leaf.slots)}.")
    for name, old in leaf.slots.items():
        if jnp.iscomplexobj(new[name]) and not jnp.iscomplexobj(old):
            raise ValueError(f"{rule.name}: a complex value cannot go in the real slot {name!r}.")
    return {k: cast(_checked(new[k], g, rule, k), old.dtype) for k, old in leaf.slots.items()}


@functools.partial(jax.jit, static_argnums=3)
def _direction(rule: Rule, g: Array, leaf: Leaf, final: bool) -> Array:
    g = widen(g)
    result = _in_precision(rule, g.dtype).direction(g, _opened(leaf, g, fresh=final))
    return cast(_checked(result, g, rule, "the direction"), g.dtype)
