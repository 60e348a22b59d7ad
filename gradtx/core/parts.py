"""Leaves of which a step sees only a part: one shard, or the rows of a sparse gradient."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gradtx.numerics.shards import Axes, Span


class Shards(NamedTuple):
    """What is known about the leaves inside `shard_map` or `pmap`."""

    varying: Mapping[int, Axes]
    """The manual axes along which each leaf differs, by its type."""
    declared: Mapping[int, Axes] | None = None
    """Those along which `across_shards` says that it is split, and not replicated."""
    typed: bool = False

    def are_parts(self, positions: Iterable[int]) -> list[bool]:
        """Which leaves are shards, or for all that is known may be."""
        axes = self.varying if self.declared is None else self.declared
        return [bool(axes.get(i)) for i in positions]

    def span(self, positions: Iterable[int]) -> Span:
        """What reductions over these leaves have to span."""
        axes = tuple((self.declared or {}).get(i, frozenset()) for i in positions)
        return Span(axes, self.typed) if any(axes) else Span()


class NeedsDense(Exception):
    """A link cannot work on some rows of these leaves, so the driver starts again without."""

    def __init__(self, positions: Iterable[int]) -> None:
        self.positions = frozenset(positions)
