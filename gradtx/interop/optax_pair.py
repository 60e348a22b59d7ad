"""A link beside its counterpart's state in optax, and the copying of fields by name."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx.core.rule import Rule
from gradtx.core.trees.layout import Layout
from gradtx.interop.clock import Clock
from gradtx.interop.entries import Entry
from gradtx.interop.target import Site

Values = dict[int, Any]
"""A params-shaped tree's arrays, by the leaves' positions."""
AS_IT_IS = object()
"""Stands for a value that is stored already, or that each step overwrites before it reads it."""


@dataclasses.dataclass
class Pair:
    """A link of gradtx's, and the state of its counterpart in optax."""

    site: Site
    entry: Entry
    clock: Clock
    idle: frozenset[int]
    """The leaves that never move. optax keeps state for them, and gradtx does not."""

    def fill(self, converted: dict[str, Any]) -> None:
        """Stores the converted values, and takes all others from the fields of their names."""
        site = self.site
        slots = site.link.slots() if isinstance(site.link, Rule) else {}
        for name in site.state or ():
            if name not in converted:
                value = self.leaves(name) if name in slots else self.entry[name].take()
            elif (value := converted[name]) is AS_IT_IS:
                continue
            (site.put_leaves if isinstance(value, dict) else site.put)(name, value)

    def leaves(self, name: str, field: Entry | None = None) -> Values:
        """The arrays for a slot, from the field of that name or from another one."""
        found = self.leaf_entries(name, field or self.entry[name])
        return {i: self._joined(entry, i) for i, entry in found.items()}

    def leaf_entries(self, name: str, field: Entry) -> dict[int, Entry]:
        layout, wanted, found = self.site.ctx.plan.layout, self.site.slot(name), {}
        for i, path in enumerate(layout.paths):
            entry = field.find(path)
            if entry is None or not any(entry.arrays()):
                if i in wanted:
                    raise self.site.ctx.plan.error(
                        f"{field.place} has nothing for {layout.describe(i)}, for which "
                        f"{self.site.link.name} keeps state. The params, masks or labels differ."
                    )
            elif i in wanted:
                found[i] = entry
            elif self._is_unneeded(entry, i):
                entry.discard()
        return found

    def _is_unneeded(self, entry: Entry, index: int) -> bool:
        if index in self.site.ctx.plan.leaves:
            # Where a leaf has no use for a slot, as for Adafactor's factors, optax keeps a dummy.
            return entry.is_array and np.size(entry.value) <= 1 and not np.any(entry.value)
        return index in self.idle and self.site.ctx.plan.layout.leaves[index] is not None

    def _joined(self, entry: Entry, index: int) -> Any:
        """An array, or the two that `split_real_and_imaginary` has made of a complex one."""
        if entry.children.keys() != {"real", "imaginary"}:
            return entry.take()
        parts = [entry["real"].take(), entry["imaginary"].take()]
        param = self.site.ctx.require_params()[index]
        if jnp.iscomplexobj(param):
            raise self.site.ctx.plan.error(
                f"{entry.place} comes from split_real_and_imaginary, which tx does not have there."
            )
        return jnp.stack(parts, max(np.ndim(parts[0]) + 1 - param.ndim, 0))

    def tree_like(self, fresh: Any, entry: Entry) -> Any:
        """Any tree, with each array taken from the same path in `entry`."""
        layout, values = Layout(fresh), {}
        for i, (path, leaf) in enumerate(zip(layout.paths, layout.leaves, strict=True)):
            if leaf is None:
                continue
            if (found := entry.find(path)) is None:
                raise self.site.ctx.plan.error(
                    f"{entry.place} lacks {'/'.join(path)!r}, which {self.site.link.name} keeps."
                )
            values[i] = self.site.fitted(found.take(), leaf, found.place)
        return layout.build(values)

    def put_tree(self, name: str) -> object:
        """Fills in a tree that a function of the user's has shaped."""
        self.site.state[name] = self.tree_like(self.site.state[name], self.entry[name])
        return AS_IT_IS

    def phase(self, field: str, period: int) -> int:
        """Reads a counter that wraps around."""
        phase = self.entry[field].take_number()
        self.clock.phases[self.entry[field].place] = phase, period
        return phase
