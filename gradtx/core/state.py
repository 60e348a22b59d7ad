"""The stored form of an optimizer's state, and its conversion to and from nodes."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array

from gradtx.core.layout import Path
from gradtx.core.link import Link, Node, Role
from gradtx.core.storage import plain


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
    """For each 16-bit dtype, a tree with the float32 values that such params were rounded from."""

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


def find(tree: Any, name: str) -> list[Any]:
    """Every entry or slot of this name in a state, which may be restored or lie inside optax's."""
    states = filter(_is_state, jax.tree.leaves(tree, _is_state))
    return [plain(x) for state in states for x in _search(as_state(state, name).links, name)]


def _search(entries: Any, name: str) -> Iterator[Any]:
    if isinstance(entries, dict) and name in entries:
        # A link may be named after its one slot, as `trace` is.
        found = entries[name]
        yield found[name] if isinstance(found, dict) and list(found) == [name] else found
    elif isinstance(entries, dict):
        for entry in entries.values():
            yield from _search(entry, name)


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


def _keys(tx: Link) -> Node:
    """A node tree that holds each stateful link's path in `State.links`."""
    seen: collections.Counter[Path] = collections.Counter()

    def visit(link: Link, prefix: Path) -> Node:
        key = None
        if link.stateful:
            seen[*prefix, link.name] += 1
            rank = seen[*prefix, link.name]
            key = (*prefix, link.name if rank == 1 else f"{link.name}_{rank}")
        named = zip(link.parts, link.part_names(), strict=True)
        return Node(key, tuple(visit(p, prefix if n is None else (*prefix, n)) for p, n in named))

    return visit(tx, ())


def pack(tx: Link, node: Node) -> dict[str, Any]:
    """The entries of `node`, keyed by their links' names."""
    links: dict[str, Any] = {}

    def visit(keys: Node, node: Node) -> None:
        if node.own is not None:
            group = links
            for name in keys.own[:-1]:
                group = group.setdefault(name, {})
            group[keys.own[-1]] = node.own
        for pair in zip(keys.parts, node.parts, strict=True):
            visit(*pair)

    visit(_keys(tx), node)
    return links


def unpack(tx: Link, links: Mapping[str, Any]) -> Node:
    """The inverse of `pack`, which refuses another optimizer's entries."""
    wanted: set[Path] = set()

    def mismatch(problem: str, key: Path) -> ValueError:
        return ValueError(
            f"{tx.name}: the state {problem} entry {'/'.join(key)!r}, so another optimizer made it."
        )

    def visit(link: Link, keys: Node) -> Node:
        own: Any = None
        if keys.own is not None:
            wanted.add(keys.own)
            own = links
            for name in keys.own:
                own = own.get(name) if isinstance(own, Mapping) else None
            # Only its own `init` can tell whether another library's link has any state.
            if own is None and link.role is not Role.UNKNOWN:
                raise mismatch("has no", keys.own)
        return Node(own, tuple(map(visit, link.parts, keys.parts)))

    def refuse_unwanted(entries: Any, prefix: Path) -> None:
        if prefix and not any(key[: len(prefix)] == prefix for key in wanted):
            raise mismatch("has an unexpected", prefix)
        if prefix not in wanted:
            for name, entry in entries.items():
                refuse_unwanted(entry, (*prefix, name))

    node = visit(tx, _keys(tx))
    refuse_unwanted(links, ())
    return node
