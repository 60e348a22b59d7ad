"""A state read by names alone, so that it looks the same live and restored without a target."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core.trees.layout import Path


class Entry:
    """A node of an optax state, which remembers whether it has been used."""

    def __init__(self, value: Any, place: str) -> None:
        self.value, self.place, self.used = value, place, False
        self.kind = type(value).__name__ if hasattr(type(value), "_fields") else None
        """The class's name, if this is a NamedTuple."""
        nodes = jax.tree.leaves_with_path(value, lambda x: x is not value)
        self.is_array = bool(nodes) and not nodes[0][0]
        self.children = {
            jax.tree_util.keystr(key, simple=True): Entry(node, place + jax.tree_util.keystr(key))
            for key, node in nodes
            if key
        }

    def __getitem__(self, name: str) -> "Entry":
        return self.children[name]

    def find(self, path: Path) -> "Entry | None":
        """The entry at `path`, out of the box that Flax may have put it in."""
        if path:
            return self[path[0]].find(path[1:]) if path[0] in self.children else None
        is_box = list(self.children) == ["value"]
        return self["value"] if is_box else self

    def arrays(self, path: Path = ()) -> Iterator[tuple[Path, "Entry"]]:
        """Every array inside, with its path."""
        if self.is_array:
            yield path, self
        for name, child in self.children.items():
            yield from child.arrays((*path, name))

    def walk(self) -> Iterator["Entry"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def peek(self) -> Any:
        """The array that this entry is. A random key gives its raw data."""
        entry = self.find(())
        if entry is None or not entry.is_array:
            raise ValueError(f"from_optax: {self.place} should be one array, but it is not.")
        is_key = jnp.issubdtype(getattr(entry.value, "dtype", float), jax.dtypes.prng_key)
        return jax.random.key_data(entry.value) if is_key else entry.value

    def take(self) -> Any:
        self.discard()
        return self.peek()

    def discard(self) -> None:
        """Marks everything inside as accounted for."""
        for entry in self.walk():
            entry.used = True

    def number(self) -> int:
        """The counter that this entry is."""
        if shape := jnp.shape(value := self.peek()):
            raise ValueError(
                f"from_optax: {self.place} has shape {shape}, but a counter is one number. If the "
                "state is replicated for pmap, import one copy of it."
            )
        return int(value)

    def take_number(self) -> int:
        self.discard()
        return self.number()

    @property
    def is_sequence(self) -> bool:
        """Whether this is a tuple or list, or the dict that `flax.serialization` makes of one."""
        return self.kind is None and self.children.keys() == set(
            map(str, range(len(self.children)))
        )

    def in_order(self) -> list["Entry"]:
        """The items of a sequence."""
        if not self.is_sequence:
            raise ValueError(f"from_optax: {self.place} should be a sequence, but it is not.")
        return [self[str(n)] for n in range(len(self.children))]
