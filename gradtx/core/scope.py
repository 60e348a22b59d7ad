"""What a link may know about the call that it is part of."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.hyper import Decay, Hyper, as_decay, is_setting, map_settings, value_at
from gradtx.core.labels import Labels
from gradtx.core.layout import Layout, View
from gradtx.core.mixing import mixes
from gradtx.core.parts import Shards
from gradtx.core.quantized import CODES, is_quantized
from gradtx.core.vectors import Spread, pick
from gradtx.numerics import increment, sharded_like, widen
from gradtx.numerics.batches import call_each
from gradtx.numerics.shards import Span, spanning
from gradtx.tree.sparse import Entries

Leaves = dict[int, Array]
"""Arrays by their position in the layout. A leaf that takes no part in the step is absent."""


@dataclasses.dataclass(frozen=True)
class Scope:
    """The leaves that reach a link, and their surroundings."""

    name: str
    """The outermost transformation's name, which heads error messages."""
    layout: Layout
    members: frozenset[int]
    params: Leaves | None
    count: Array
    """How many updates came before this one."""
    leaf_steps: Spread | None = None
    """Step numbers that differ from leaf to leaf."""
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    given: Leaves = dataclasses.field(default_factory=dict)
    """The gradients as they came in, which lie in memory already."""
    claimed: frozenset[str] = frozenset()
    """The names in `extra` that some link asks for by name."""
    dtypes: Mapping[int, tuple[np.dtype, np.dtype]] = dataclasses.field(default_factory=dict)
    """The types that each gradient and its parameter came in."""
    final: bool = False
    """Whether the updates being formed are the result, and not input to a later link's state."""
    shards: Shards = dataclasses.field(default=Shards({}))
    rows: Mapping[int, Entries] = dataclasses.field(default_factory=dict)
    """For each sparse gradient, the places in its leaf that its values belong to."""
    bits: int | None = None
    """How many bits rules store each element of a large slot in, if fewer than its type has."""
    _labels: dict[Labels, dict[int, Hashable]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_params(cls, name: str, layout: Layout) -> Self:
        """All of a tree's floats, before the first step."""
        floats = layout.floats
        return cls(name, layout, frozenset(floats), floats, jnp.zeros((), jnp.int32))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def only(self, members: Iterable[int]) -> Self:
        return self.replace(members=self.members.intersection(members))

    def select(self, leaves: Leaves) -> Leaves:
        return {i: leaf for i, leaf in leaves.items() if i in self.members}

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.name}: {problem}")

    def stored(self, tree: Any) -> View:
        """A params-shaped tree from the state, by position."""
        return self.layout.view(tree, f"{self.name}: the state")

    def check_stored(self, stored: Any, gradient: Any, index: int) -> Any:
        """A leaf's array from the state, if it has the shape that the gradient calls for."""
        shape = getattr(stored[CODES] if is_quantized(stored) else stored, "shape", None)
        if shape == gradient.shape:
            return stored
        where = self.layout.describe(index)
        if stored is None:
            raise self.error(
                f"{where} has a gradient but no state. At init it was absent, masked or no float."
            )
        raise self.error(
            f"{where} needs a state of shape {gradient.shape}, but its state has shape {shape}."
        )

    @contextlib.contextmanager
    def blaming_absent(self, user: str, grads: Leaves) -> Iterator[None]:
        """Adds to an error that a leaf is missing from `grads`, which is a likely cause."""
        try:
            yield
        except (TypeError, ValueError) as error:
            if absent := [i for i in range(len(self.layout.leaves)) if i not in grads]:
                error.add_note(
                    f"{self.name}: {user} was given None for {self.layout.describe(absent[0])}, "
                    "which is frozen, masked or without a gradient. Not every link can take that."
                )
            raise

    def require_params(self, user: str) -> Leaves:
        if self.params is None:
            raise self.error(f"{user} needs the params. Call update(grads, state, params).")
        return self.select(self.params)

    def tree(self, leaves: Leaves) -> Any:
        """Leaves as a user's function gets them: in the params' containers, and widened."""
        return self.layout.build({i: widen(leaf) for i, leaf in leaves.items()})

    def own_params(self) -> Any:
        """The members' params as such a tree, if there are params."""
        return None if self.params is None else self.tree(self.select(self.params))

    def on_trees(self, user: str, function: Callable[[Any, Any], Any], grads: Leaves) -> Any:
        """A user's `function(updates, params)`, under the checks of `on_whole_leaves`."""

        def call(grads: Leaves, params: Leaves) -> Any:
            return function(self.tree(grads), None if self.params is None else self.tree(params))

        return self.on_whole_leaves(user, call, grads, self.select(self.params or {}))

    def params_with(self, changed: Leaves) -> Any:
        """All the params as the user gave them, with new values for some."""
        given = self.layout.leaves
        new = {i: sharded_like(x.astype(given[i].dtype), given[i]) for i, x in changed.items()}
        return self.layout.replace(new)

    def leaves(self, tree: Any, positions: Iterable[int], what: str) -> Leaves:
        """Some leaves of a params-shaped tree from a user's function, unless they are `None`."""
        view = self.layout.view(tree, f"{self.name}: {what}")
        return {i: view[i] for i in positions if view[i] is not None}

    def on_leaf(self, index: int, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, with reductions that span the shards of this leaf."""
        with spanning(self.shards.span([index])):
            return function(*args)

    def on_leaves(self, jitted: Any, calls: Mapping[int, Any], **static: Any) -> dict[int, Any]:
        """`on_leaf` for each leaf's tuple of arguments."""
        by_span: dict[Span, dict[int, Any]] = {}
        for i, arguments in calls.items():
            by_span.setdefault(self.shards.span([i]), {})[i] = arguments
        results: dict[int, Any] = {}
        for span, alike in by_span.items():
            with spanning(span):
                results |= call_each(jitted, alike, **static)
        return {i: results[i] for i in calls}

    def on_whole_leaves(
        self, user: str, function: Callable[..., Any], *trees: Mapping[int, Any]
    ) -> Any:
        """`function(*trees)`, with reductions that span shards. Refuses any other mixing of them.

        Each tree holds arrays by the position of the leaf that they belong to.
        """
        positions = sorted(trees[0])
        if not any(self.shards.are_parts(positions)):
            return function(*trees)
        flags = [dict(zip(tree, self.shards.are_parts(tree), strict=True)) for tree in trees]
        with spanning(self.shards.span(positions)):
            if mixes(function, trees, flags):
                self.refuse_shards(user, positions)
            return function(*trees)

    def refuse_shards(self, user: str, positions: Iterable[int]) -> None:
        """Raises an error if any of these leaves is a shard, which `user` would get wrong."""
        for i in positions:
            if not any(self.shards.are_parts([i])):
                continue
            leaf = self.layout.describe(i)
            if self.shards.declared is not None:
                raise self.error(
                    f"{user} needs all of {leaf} at once, so across_shards cannot give its "
                    "one-device result. Call update under a sharded jit, outside shard_map or pmap."
                )
            axes = tuple(sorted(self.shards.varying[i], key=str))
            raise self.error(
                f"{user} looks at {leaf} as a whole, but that differs along the manual axes "
                f"{axes}. If those are shards of one model, use across_shards(tx, {axes}). "
                "If they are separate replicas, use across_shards(tx, ())."
            )

    def labels(self, labels: Labels, what: str) -> dict[int, Hashable]:
        """Each member's label. Routing asks many times, so answers are kept for the call."""
        known = self._labels.setdefault(labels, {})
        if missing := self.members - known.keys():
            known |= labels.resolve(self.layout, missing, f"{self.name}: {what}")
        return {i: known[i] for i in self.members}

    def masked(self, mask: Labels) -> frozenset[int]:
        """The members for which `mask` is true."""
        labels = self.labels(mask, "the mask")
        for i, label in labels.items():
            if label not in (True, False):
                raise self.error(f"the mask of {self.layout.describe(i)} is {label!r}, not a bool.")
        return frozenset(i for i, label in labels.items() if label)

    @property
    def steps(self) -> Leaves:
        """The number t of this step for each member, from 1."""
        if self.leaf_steps is None:
            return dict.fromkeys(self.members, increment(self.count))
        return self.leaf_steps.each

    def per_leaf(self, value: Hyper, what: str, leaves: Leaves) -> dict[int, Any]:
        """A hyperparameter's current value for each of `leaves`."""
        settings = Layout(value_at(value, self.count), is_setting)
        if callable(settings.tree) and type(settings.tree) is not type(self.layout.tree):
            raise self.error(
                f"{what} is a callable pytree, but no tree like the params. If it is a schedule, "
                "pass jax.tree_util.Partial(type(schedule).__call__, schedule)."
            )
        if settings.paths == [()]:
            values: dict[int, Any] = dict.fromkeys(leaves, settings.tree)
        else:
            values = self.layout.spread(settings, leaves, f"{self.name}: {what}")
        for i, setting in values.items():
            shape = getattr(setting.rate if isinstance(setting, Decay) else setting, "shape", ())
            if not shape:
                continue
            if not _broadcasts_to(shape, wanted := self.rows.get(i, leaves[i]).shape):
                raise self.error(
                    f"{what} has shape {shape}, which does not fit {self.layout.describe(i)} of "
                    f"shape {wanted}. To try several values at once, use jax.vmap."
                )
            if i in self.rows:
                whole = functools.partial(jnp.broadcast_to, shape=wanted)
                values[i] = jax.tree.map(self.rows[i].take, jax.tree.map(whole, setting))
        return values

    def decays(self, value: Hyper, what: str, leaves: Leaves) -> dict[int, Decay]:
        """Like `per_leaf`, with bias corrections that are computed once and not once a leaf."""
        decays = self.per_leaf(map_settings(as_decay, value_at(value, self.count)), what, leaves)
        steps = increment(self.count) if self.leaf_steps is None else self.leaf_steps.vector
        shared: dict[int, Decay] = {}
        result = {}
        for i, decay in decays.items():
            if self.leaf_steps is not None and decay.rate.ndim:
                result[i] = decay.at_step(self.leaf_steps.each[i])
                continue
            if id(decay) not in shared:
                shared[id(decay)] = decay.at_step(steps)
            result[i] = shared[id(decay)]
            if self.leaf_steps is not None:
                result[i] = pick(result[i], self.leaf_steps.indices[i])
        return result

    def scalar(self, value: Hyper, what: str) -> Array:
        """The current value of a hyperparameter that holds for the whole tree."""
        value = value_at(value, self.count)
        if getattr(value, "shape", None) != ():
            raise self.error(f"{what} holds for the whole tree, so it must be a single number.")
        return value

    def scalar_decay(self, value: Hyper, what: str) -> Decay:
        """Like `scalar`, for a decay."""
        decay = map_settings(as_decay, value_at(value, self.count))
        self.scalar(map_settings(lambda x: x.rate, decay), what)
        return decay.at_step(increment(self.count))


def _broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
