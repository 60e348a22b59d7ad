"""Rules: the maths of one leaf, lifted to whole trees."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradtx.core import calls as one_leaf
from gradtx.core.calls import check_part, in_precision
from gradtx.core.fields import hyper_fields
from gradtx.core.leaf import Leaf, Slot
from gradtx.core.leaves import is_float
from gradtx.core.link import Link, Node
from gradtx.core.scope import Leaves, Scope
from gradtx.core.slots import StoredSlot
from gradtx.core.transformation import GradientTransformation
from gradtx.numerics import cast, increment, widest_real_dtype
from gradtx.numerics.reductions import is_converted
from gradtx.numerics.staging import is_large


class _Note(NamedTuple):
    summary: Any
    handed: dict[int, dict[str, Any]]
    """For each leaf, values that last for this step only."""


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
    costly: ClassVar[bool] = False
    """Whether `accumulate` needs large temporaries, so that leaves should take turns."""

    def slots(self) -> dict[str, Slot]:
        """The arrays to keep for each leaf, by name."""
        return {}

    def shared(self) -> dict[str, ArrayLike]:
        """The first values of numbers to keep for the whole tree. `conclude` updates them."""
        return {}

    def summarize(self, grads: list[Array]) -> Any:
        """Reduces all gradients to a few numbers, which each leaf sees as `leaf.summary`.

        These gradients may have 16 bits. The reductions in `gradtx.tree` widen them as they read.
        """
        return None

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        """The slots' new values, from the gradient and their old ones.

        Any other entry is handed to `direction` and not stored. That suits a leaf's norm or a
        costly result, which is then computed once, and only on steps that are not skipped.
        """
        raise NotImplementedError(f"{self.name} has slots, so it must define accumulate(g, leaf).")

    def tally(self, g: Array, old: Leaf, new: Leaf) -> dict[str, Array]:
        """One leaf's terms of the sums that `conclude` gets."""
        return {}

    def conclude(self, sums: dict[str, Array], tree: Leaf) -> dict[str, Array]:
        """The shared numbers' new values, after `accumulate`. `tree` holds their old ones."""
        raise NotImplementedError(f"{self.name} has shared numbers, so it must define conclude.")

    def direction(self, g: Array, leaf: Leaf) -> Array:
        """The output, from the gradient and the slots' new values."""
        raise NotImplementedError(f"{self.name} must define direction(g, leaf).")

    @property
    def stateful(self) -> bool:
        return bool(self.slots()) or self._defines("shared")

    @property
    def tree_wide(self) -> bool:
        return self._defines("summarize") or self._defines("tally")

    @property
    def busy(self) -> bool:
        return super().busy or self._defines("accumulate")

    @property
    def accumulates(self) -> bool:
        return bool(self.slots()) or self._defines("accumulate")

    @property
    def _advances(self) -> bool:
        """Whether `advance` visits the leaves."""
        return self.accumulates or self._defines("shared")

    @property
    def takes_rows(self) -> bool:
        keeps_points = any(slot.is_exact for slot in self.slots().values())
        return not (keeps_points or self.has_odd_slots or self.costly or self._defines("tally"))

    @property
    def has_odd_slots(self) -> bool:
        return any(slot.like not in (None, jnp.sum) for slot in self.slots().values())

    def map_bulk(self, function: Callable[[Array], Any], own: Any, scope: Scope) -> Any:
        return own | {k: jax.tree.map(function, own[k]) for k in self.slots()}

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Rule, method)

    def start(self, scope: Scope) -> Any:
        params = scope.require_params(self.name)
        rules = self._bind(params, scope)
        if not self.stateful:
            return None
        if taken := self.slots().keys() & {field.name for field in dataclasses.fields(Leaf)}:
            name = min(taken)
            raise ValueError(f"{self.name}: leaf.{name} is taken, so rename the slot {name!r}.")
        calls = {i: (rules[i], param) for i, param in params.items()}
        slots = scope.on_leaves(one_leaf.start, calls, bits=scope.bits)
        own = {k: scope.layout.build({i: slots[i][k] for i in slots}) for k in self.slots()}
        if not self._defines("shared"):
            return own
        dtype = widest_real_dtype(params.values())
        first = {k: jnp.asarray(x) for k, x in self._bind_whole(scope, dtype).shared().items()}
        return own | {k: cast(x, dtype if is_float(x) else x.dtype) for k, x in first.items()}

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        routed = zip(self.parts, node.parts, self.scopes(scope), strict=True)
        parts = tuple(part.advance(grads, inner, its) for part, inner, its in routed)
        note = _Note(self._summary(grads, scope), self._deal(grads, node))
        node = Node(node.own, parts, note)
        if not self._advances:
            return node

        stored, shared = self._stored(node, scope)
        calls = dict(self._calls(grads, stored, shared, node, scope, check=True))
        new = {i: leaf for i, (_, _, leaf) in calls.items()}
        accumulated = self._accumulated(calls, scope) if self.accumulates else {}
        for i, (slots, handed, _) in accumulated.items():
            note.handed[i] = note.handed.get(i, {}) | handed
            new[i] = dataclasses.replace(new[i], slots=slots, others=new[i].others | handed)
        if shared and (calls or not self._defines("tally")):
            tallied = calls if self._defines("tally") else {}
            tallies = scope.on_leaves(one_leaf.tally, {i: (*calls[i], new[i]) for i in tallied})
            terms = list(tallies.values())
            shared = self._concluded(terms, shared, note, widest_real_dtype(grads.values()), scope)
        steps = {i: leaf.step for i, leaf in new.items()}
        own = {k: x.written({i: new[i].slots[k] for i in new}, steps) for k, x in stored.items()}
        return node._replace(own=own | shared or None)

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        calls = self._calls(grads, *self._stored(node, scope), node, scope, not self._advances)
        outputs = scope.on_leaves(one_leaf.direction, dict(calls), final=scope.final)
        return outputs | {i: scope.rows[i].masked(outputs[i]) for i in scope.rows if i in outputs}

    def _accumulated(self, calls: dict[int, Any], scope: Scope) -> dict[int, Any]:
        """Calls `accumulate`. Large leaves that may need temporaries take turns."""
        results, turn = {}, None
        for i, (rule, g, old) in calls.items():
            unstored = is_converted(g) or g is not scope.given.get(i)
            if is_large(g) and (unstored or self.costly or self._inner):
                # A turn that differs between devices would make a replicated leaf differ too.
                turn = None if scope.shards.varying else turn
                results[i] = scope.on_leaf(i, one_leaf.accumulate, rule, g, old, turn, unstored)
                turn = results[i][2]
        rest = {i: arguments for i, arguments in calls.items() if i not in results}
        return results | scope.on_leaves(one_leaf.accumulate, rest)

    def _summary(self, grads: Leaves, scope: Scope) -> Any:
        if not self._defines("summarize"):
            return None
        return scope.on_whole_leaves(
            self.name, lambda g: self.summarize([g[i] for i in sorted(g)]), grads
        )

    def _deal(self, grads: Leaves, node: Node) -> dict[int, dict[str, Any]]:
        """Values for each leaf to begin the step with."""
        return {}

    def _stored(self, node: Node, scope: Scope) -> tuple[dict[str, StoredSlot], dict[str, Array]]:
        own, slots = node.own or {}, self.slots()
        shared = self._bind_whole(scope, np.float32).shared() if self._defines("shared") else {}
        if sorted(own) != (wanted := sorted([*slots, *shared])):
            raise scope.error(
                f"the state of {self.name} holds {sorted(own)}, but it needs {wanted}."
            )
        return {k: StoredSlot(slots[k], own[k], scope) for k in slots}, {k: own[k] for k in shared}

    def _concluded(
        self, terms: list[Any], shared: dict[str, Array], note: _Note, dtype: Any, scope: Scope
    ) -> dict[str, Array]:
        sums = {k: jnp.stack([cast(t[k], dtype) for t in terms]).sum(0) for k in (terms or [{}])[0]}
        extra = {name: scope.extra[name] for name in self.extra_args}
        step = increment(scope.count)
        tree = Leaf({}, shared, None, note.summary, extra, step, step.astype(dtype))
        new = self._bind_whole(scope, dtype).conclude(sums, tree)
        return {k: cast(new[k], old.dtype) for k, old in shared.items()}

    def _bind(self, leaves: Leaves, scope: Scope) -> dict[int, Self]:
        """For each leaf, the rule with that leaf's hyperparameters and labels at this step."""
        decays = hyper_fields(self, "decay")
        values: dict[str, dict[int, Any]] = {
            name: (scope.decays if name in decays else scope.per_leaf)(value, name, leaves)
            for name, value in hyper_fields(self).items()
        }
        values |= {k: scope.labels(x, k) for k, x in hyper_fields(self, "labels").items()}
        alone = self._with(**dict.fromkeys(self._inner))
        return {i: alone._with(**{name: values[name][i] for name in values}) for i in leaves}

    def _bind_whole(self, scope: Scope, dtype: Any) -> Self:
        """The rule with the one value that each hyperparameter has for the whole tree."""
        decays = hyper_fields(self, "decay")
        values = {
            name: (scope.scalar_decay if name in decays else scope.scalar)(value, name)
            for name, value in hyper_fields(self).items()
        }
        return in_precision(self._with(**values), dtype)

    @property
    def _inner(self) -> dict[str, Link]:
        """The transformations among the fields, in the order of `parts`."""
        return {k: x for k in self._leaf_fields if isinstance(x := getattr(self, k), Link)}

    def _calls(
        self,
        grads: Leaves,
        stored: dict[str, StoredSlot],
        shared: Any,
        node: Node,
        scope: Scope,
        check: bool,
    ) -> Iterator[tuple[int, tuple[Self, Array, Leaf]]]:
        params = scope.require_params(self.name) if self.needs_params else {}
        extra = {name: scope.extra[name] for name in self.extra_args}
        summary, handed = node.note or _Note(None, {})
        routed = zip(self._inner.items(), node.parts, self.scopes(scope), strict=True)
        outputs = {k: part.emit(grads, inner, its) for (k, part), inner, its in routed}
        grads = {i: g for i, g in grads.items() if all(i in output for output in outputs.values())}
        reshaped, steps = any(slot.like for slot in self.slots().values()), scope.steps
        for i, rule in self._bind(grads, scope).items():
            g, param = grads[i], params.get(i)
            param = scope.rows[i].take(param) if i in scope.rows and param is not None else param
            wanted = dict.fromkeys(stored, g)
            if reshaped:
                wanted = scope.on_leaf(i, one_leaf.first_values.eval_shape, rule, g)
            others = handed.get(i, {}) | {k: output[i] for k, output in outputs.items()}
            leaf = Leaf(wanted, shared | others, param, summary, extra, steps[i])
            if check:
                check_part(rule, g, leaf, others, i, scope)
            slots = {k: slot.read(i, wanted[k]) for k, slot in stored.items()}
            yield i, (rule, g, dataclasses.replace(leaf, slots=slots))
