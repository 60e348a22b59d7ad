"""A summary's rows, their grouping, and their layout as text or HTML."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import tabulate

from gradtx.rules.matrices import DimensionNumbers

_ANSWERS = {True: "yes", False: "no", None: "unknown"}
_NUMERIC = "leaves", "size", "state bytes"
_WIDEST_CELL = 48
_MOST_NAMES = 3


class Row(NamedTuple):
    """One leaf, a group of leaves, or with no `paths` the state that belongs to no leaf."""

    name: str
    """The leaf's path, or a pattern that covers the group's."""
    paths: tuple[str, ...]
    size: int
    """The number of elements in the leaves."""
    state_bytes: int
    rules: tuple[str, ...] = ()
    """The links that reach the leaves, in order. A wrapper comes before what it wraps."""
    labels: tuple[Hashable, ...] = ()
    """The leaves' labels in each `partition` that they pass."""
    decays: bool | None = False
    """Whether they are pulled towards zero. `None` if a link's maths is unknown."""
    frozen: bool | None = False
    """Whether their updates are always zero. `None` if a link's maths is unknown."""
    axes: DimensionNumbers | None = None
    """The axes of their matrices. `None` if no link treats them as matrices."""
    learning_rate: float | tuple[float, float] | None = None
    """Their learning rate times the `scale` factors after their last direction. It is a lowest and
    a highest value if it varies within a leaf, and `None` if it cannot be seen."""


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. It prints as a table, in a terminal and in a notebook.

    Args:
        rows: A row for each leaf or group of leaves. `table[path]` finds one.
    """

    rows: tuple[Row, ...]
    """A row for each leaf or group, and a last one for the state that belongs to no leaf."""

    @property
    def size(self) -> int:
        """The number of elements in the params."""
        return sum(row.size for row in self.rows)

    @property
    def state_bytes(self) -> int:
        """The size of the whole state, over all devices and with each replica counted once."""
        return sum(row.state_bytes for row in self.rows)

    def __getitem__(self, path: str) -> Row:
        """The row that holds the leaf with this path, such as `body/kernel`."""
        for row in self.rows:
            if path in row.paths:
                return row
        raise KeyError(f"No leaf has the path {path!r}.")

    def __contains__(self, path: str) -> bool:
        return any(path in row.paths for row in self.rows)

    def grouped(self, depth: int = 0) -> "Summary":
        """Merges the leaves that are treated alike and share the first `depth` parts of a path."""
        if not isinstance(depth, int) or depth < 0:
            raise ValueError(f"grouped: depth must be an int, at least 0, got {depth!r}.")
        groups: dict[Hashable, list[Row]] = {}
        for row in self.rows[:-1]:
            start = tuple(row.name.split("/")[:depth])
            key = start, row.rules, row.labels, row.decays, row.frozen, row.axes, row.learning_rate
            groups.setdefault(key, []).append(row)
        return Summary((*map(_merged, groups.values()), self.rows[-1]))

    def __repr__(self) -> str:
        return self._table("simple", _WIDEST_CELL)

    def _repr_html_(self) -> str:
        return str(self._table("html", None))

    def _table(self, style: str, width: int | None) -> str:
        columns = {
            "params": [row.name for row in self.rows] + ["total"],
            "leaves": self._numbers(lambda row: len(row.paths)),
            "size": self._numbers(lambda row: row.size),
            "label": self._words(lambda row: "/".join(map(str, row.labels))),
            "rules": self._words(lambda row: ", ".join(row.rules)),
            "matrix axes": self._words(lambda row: _axes(row.axes)),
            "learning rate": self._words(lambda row: _rate(row.learning_rate)),
            "decays": self._words(lambda row: _ANSWERS[row.decays]),
            "frozen": self._words(lambda row: _ANSWERS[row.frozen]),
            "state bytes": self._numbers(lambda row: row.state_bytes),
        }
        if all(len(row.paths) <= 1 for row in self.rows):
            del columns["leaves"]
        for name in "label", "matrix axes", "learning rate":
            if not any(columns[name]):
                del columns[name]
        return tabulate.tabulate(
            columns,
            headers="keys",
            tablefmt=style,
            disable_numparse=True,
            colalign=["right" if name in _NUMERIC else "left" for name in columns],
            maxcolwidths=[width if name == "rules" else None for name in columns],
        )

    def _numbers(self, read: Callable[[Row], int]) -> list[str]:
        values = [read(row) for row in self.rows]
        return [f"{value:,}" for value in (*values, sum(values))]

    def _words(self, read: Callable[[Row], str]) -> list[str]:
        return [read(row) if row.paths else "" for row in self.rows] + [""]


def _axes(axes: DimensionNumbers | None) -> str:
    """The inputs by the outputs, such as `0 × 1,2`."""
    sides = (axes.reduction_axis, axes.output_axis) if axes else ()
    return " × ".join(",".join(map(str, np.ravel(side))) for side in sides)


def _rate(rate: float | tuple[float, float] | None) -> str:
    return "" if rate is None else " to ".join(f"{x:.3g}" for x in np.ravel(rate))


def _merged(rows: Sequence[Row]) -> Row:
    paths = tuple(path for row in rows for path in row.paths)
    return rows[0]._replace(
        name=rows[0].name if len(rows) == 1 else _pattern(paths),
        paths=paths,
        size=sum(row.size for row in rows),
        state_bytes=sum(row.state_bytes for row in rows),
    )


def _pattern(paths: Sequence[str]) -> str:
    """Such as `blocks/*/{bias,scale}`."""
    split = [path.split("/") for path in paths]
    levels = map(set, zip(*(parts[:-1] for parts in split), strict=False))
    start = [name for (name,) in itertools.takewhile(lambda level: len(level) == 1, levels)]
    names = sorted({parts[-1] for parts in split})
    if len(names) > _MOST_NAMES:
        return "/".join([*start, "*"])
    between = ["*"] if any(len(parts) > len(start) + 1 for parts in split) else []
    return "/".join([*start, *between, names[0] if len(names) == 1 else f"{{{','.join(names)}}}"])
