"""The stored form of an optimizer's state, and its conversion to and from nodes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.core.plan import Plan
from gradtx.core.protocol import CLASSES, Node
from gradtx.core.storage.records import plain
from gradtx.core.trees.layout import Path


class State(NamedTuple):
    """The state of any transformation.

    `state["name"]` is short for `state.links["name"]`, and `state.mu` finds the one link that
    stores a `mu`, and decodes it if it is quantized or padded.
    """

    count: Array  # type: ignore[assignment]
    """The number of calls of `update` so far."""
    links: dict[str, Any]
    """An entry for each link that has state, under the link's name."""
    unrounded: Any
    """The master weights: for each 16-bit dtype, a tree with such params' float32 values."""

    def __getitem__(self, key: Any) -> Any:
        return self.links[key] if isinstance(key, str) else tuple.__getitem__(self, key)

    def __getattr__(self, name: str) -> Any:
        found = [] if name.startswith("_") else find(self, name)
        if len(found) != 1:
            raise AttributeError(
                f"{len(found)} links store {name!r}. Look in state.links, and for a hyperparameter "
                "use gradtx.get_hyperparameter."
            )
        return found[0]


def _is_state(node: Any) -> bool:
    is_restored = isinstance(node, Mapping) and node.keys() == set(State._fields)
    return is_restored or isinstance(node, State)


def as_state(state: Any, owner: str) -> State:
    """Also takes the plain dict that a checkpoint restored without a target holds."""
    if isinstance(state, State):
        return state
    if _is_state(state):
        return State(**{field: state[field] for field in State._fields})
    raise TypeError(
        f"{owner}: the state must come from init(params), got a {type(state).__name__}. "
        "The order of the arguments is update(grads, state, params). To go on from optax's state, "
        "use gradtx.from_optax."
    )


def find(tree: Any, name: str) -> list[Any]:
    """Every entry or slot of this name in a state, which may be restored or lie inside optax's."""
    states = filter(_is_state, jax.tree.leaves(tree, _is_state))
    return [plain(x) for state in states for x in _search(as_state(state, name).links, name)]


def _search(group: Any, name: str) -> Iterator[Any]:
    """It never looks inside a slot, where the params' own names begin."""
    for key, value in group.items():
        if not isinstance(value, dict):
            yield from [value] * (key == name and not jax.tree_util.all_leaves([value]))
        elif not _is_entry(key, value):
            yield from _search(value, name)
        elif name in value or name == key:
            yield value.get(name, value)


def _is_entry(key: Any, value: dict[Any, Any]) -> bool:
    """Whether a dict is one link's entry, and not a group that bears a link's name."""
    if (cls := _class_of(key)) is None or cls.stateful is False:
        return False
    nested = {k for k, x in value.items() if _class_of(k) and isinstance(x, dict | tuple)}
    # `trace` has a slot of its own name, so a group of that name makes three in a row.
    is_thrice = list(value) == [key] and isinstance(value[key], dict) and list(value[key]) == [key]
    return not nested or (cls.has_slots(value) and not is_thrice)


def _class_of(key: Any) -> Any:
    return CLASSES.get(key) or CLASSES.get(re.sub(r"_\d+$", "", str(key)))


def pack(entries: Mapping[Plan, Any]) -> dict[str, Any]:
    """`State.links`, from each transformation's entry."""
    links: dict[str, Any] = {}
    for plan, entry in entries.items():
        if entry is not None and plan.key:
            group = links
            for name in plan.group:
                group = group.setdefault(name, {})
            group[plan.key[-1]] = entry
    return links


def unpack(root: Plan, links: Mapping[str, Any]) -> Node:
    """The nodes of `State.links`. Refuses another optimizer's entries."""
    keys = {plan.key for plan in root.walk() if plan.key}

    def mismatch(problem: str, key: Path) -> ValueError:
        entry = "/".join(key)
        return root.error(f"the state {problem} entry {entry!r}, so another optimizer made it.")

    def node(plan: Plan) -> Node:
        entry: Any = links if plan.key else None
        for name in plan.key or ():
            entry = entry.get(name) if isinstance(entry, Mapping) else None
        if entry is None and plan.key and plan.tx.stateful:
            raise mismatch("has no", plan.key)
        return Node(entry, tuple(map(node, plan.children)))

    result, groups = node(root), [(Path(), links)]
    for prefix, group in groups:
        for name, entry in group.items():
            if (path := (*prefix, name)) not in keys:
                if not any(key[: len(path)] == path for key in keys):
                    raise mismatch("has an unexpected", path)
                groups.append((path, entry))
    return result


def counts(root: Plan, state: State) -> dict[Plan, Any]:
    """The count that each transformation's schedules read at the next update."""
    found: dict[Any, Any] = {None: state.count}
    entries = root.entries(unpack(root, state.links))
    for plan, entry in entries.items():
        found[plan] = plan.tx.inner_count(entry, found[plan.parent])
        for outer in plan.ancestors():
            if (restarts := outer.tx.is_restarting(entries[outer])) is not False:
                found[plan] = jnp.where(restarts, 0, found[plan])
    return found
