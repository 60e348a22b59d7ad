"""Finding each link's state among those that optax's chains, masks and partitions hold."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gradtx.core.trees.layout import Path
from gradtx.interop.entries import Entry
from gradtx.interop.optax_forms import COUNTER, is_injection, recognized


class _Member(NamedTuple):
    entry: Entry
    groups: Path
    """The names of the `partition` groups and named links that it is in."""
    is_link: bool
    """Whether it is one link's state, and not something that holds several."""


class Level:
    """The states inside one entry, down to the wrappers that have state of their own."""

    def __init__(self, entry: Entry) -> None:
        self._members = list(_members(entry, ()))
        self._taken: set[Entry] = set()
        self._last: dict[Path, tuple[int, str]] = {}

    def counters(self) -> list[Entry]:
        """The counts of schedules and of injections, which no link of gradtx's stands for."""
        found = [m.entry for m in self._members if COUNTER.fits(m.entry) or is_injection(m.entry)]
        return [entry["count"] for entry in found]

    def injections(self) -> list[Entry]:
        """The states of `inject_hyperparams` that no link has taken."""
        return [m.entry for m in self._free() if is_injection(m.entry)]

    def links_inside(self, entry: Entry) -> list[Entry]:
        inside = set(entry.walk())
        return [m.entry for m in self._members if m.is_link and m.entry in inside]

    def take(self, fits: Callable[[Entry], bool], groups: Path, owner: str) -> Entry | None:
        """The next state that fits, from the group whose name is most like `groups`."""

        def likeness(member: _Member) -> tuple[bool, int]:
            pairs = zip(member.groups, groups, strict=False)
            shared = itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
            return member.groups == groups, len(list(shared))

        if not (candidates := [m for m in self._free() if fits(m.entry)]):
            return None
        best = max(candidates, key=likeness)
        inside = set(best.entry.walk())
        for other in candidates:
            is_rival = other.groups != best.groups and other.entry not in inside
            if is_rival and likeness(other) == likeness(best):
                raise ValueError(
                    f"from_optax: the state of {owner} could be {best.entry.place} or "
                    f"{other.entry.place}. Give the groups of tx the names that they have in optax."
                )
        self._check_order(best, owner)
        self._taken |= inside
        return best.entry

    def describe_free(self) -> str:
        """The states that are still to be had, for an error."""
        free = [m.entry for m in self._free() if m.is_link and not COUNTER.fits(m.entry)]
        shown = [f"{e.kind or sorted(e.children)} at {e.place}" for e in free if any(e.arrays())]
        return f"It has {', '.join(shown)}." if shown else "It has no other link's state left."

    def _free(self) -> list[_Member]:
        return [m for m in self._members if self._taken.isdisjoint(m.entry.walk()) or self._open(m)]

    def _open(self, member: _Member) -> bool:
        return is_injection(member.entry) and member.entry not in self._taken

    def _check_order(self, member: _Member, owner: str) -> None:
        position = self._members.index(member)
        last, before = self._last.get(member.groups, (-1, ""))
        if position < last:
            raise ValueError(
                f"from_optax: tx has {owner} after {before}, but optax's chain has them the other "
                "way round, so another optimizer made this state."
            )
        self._last[member.groups] = position, owner


def _members(entry: Entry, groups: Path) -> Iterator[_Member]:
    parts = _parts(entry)
    yield _Member(entry, groups, parts is None)
    for name, part in parts or ():
        yield from _members(part, groups if name is None else (*groups, name))


def _parts(entry: Entry) -> list[tuple[str | None, Entry]] | None:
    """The states that an entry holds, with the names of those that have one. `None` for a link."""
    names = list(entry.children)
    if names == ["inner_state"]:
        return [(None, entry["inner_state"])]
    if names == ["inner_states"]:
        return list(entry["inner_states"].children.items())
    if is_injection(entry):
        schedules = entry.children.get("hyperparams_states")
        states = [*(schedules.children.values() if schedules else ()), entry["inner_state"]]
        return [(None, state) for state in states]
    if entry.is_array or entry.kind:
        return None
    if entry.is_sequence:
        return [(None, part) for part in entry.in_order()]
    # A dict is a named chain's state, unless a checkpoint has made it out of a NamedTuple.
    is_named_chain = any(part.kind for part in entry.children.values())
    return None if recognized(entry) and not is_named_chain else list(entry.children.items())
