"""Entries that list the leaves in a tree's own order, as other libraries and gradtx 0.1.0 do."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx.combinators.accumulate import MultiSteps
from gradtx.combinators.counts import count_per_leaf
from gradtx.combinators.flat import flatten
from gradtx.core.plan import Plan
from gradtx.core.storage.vectors import SORTED

VECTORS: dict[type, str] = {MultiSteps: "spent", count_per_leaf: "steps"}


def without_order(plan: Plan, entry: Any) -> Any:
    """An entry without its record of the leaves' order."""
    if isinstance(plan.tx, flatten):
        return None
    return {k: x for k, x in entry.items() if k != SORTED} if type(plan.tx) in VECTORS else entry


def sorted_by_path(entries: dict[Plan, Any], fresh: dict[Plan, Any]) -> dict[Plan, Any]:
    """The entries in the order of `fresh`. One that records no order has the tree's own."""
    entries = dict(entries)
    for plan, entry in list(entries.items()):
        if name := VECTORS.get(type(plan.tx)):
            entry, vector = entries[plan], entries[plan][name]
            if (
                SORTED in fresh[plan]
                and SORTED not in entry
                and len(vector) == len(plan.layout.order)
            ):
                vector = jnp.asarray(vector)[np.array(plan.layout.order)]
            record = {SORTED: fresh[plan][SORTED]} if SORTED in fresh[plan] else {}
            entries[plan] = without_order(plan, entry) | {name: vector} | record
        elif isinstance(plan.tx, flatten):
            if entry is None and fresh[plan] is not None:
                entries |= _reordered(plan, entries)
            is_other = None not in (entry, fresh[plan]) and list(entry) != list(fresh[plan])
            if is_other:
                raise plan.error("the state inside flatten is for other leaves.")
            entries[plan] = fresh[plan]
    return entries


def _reordered(plan: Plan, entries: dict[Plan, Any]) -> dict[Plan, Any]:
    """The entries inside a `flatten`, with the vector's pieces sorted by path."""
    sizes = {i: plan.layout.leaves[i].size for i in sorted(plan.leaves)}
    ends = dict(zip(sizes, np.cumsum(list(sizes.values())), strict=True))
    pieces = [np.arange(ends[i] - sizes[i], ends[i]) for i in plan.layout.order if i in sizes]
    indices = np.concatenate([np.zeros(0, int), *pieces])

    def reordered(x: Any) -> Any:
        return jnp.asarray(x)[..., indices] if np.shape(x)[-1:] == indices.shape else x

    inside = [each for each in plan.children[0].walk() if entries[each] is not None]
    return {each: each.tx.map_slots(reordered, entries[each], each) for each in inside}
