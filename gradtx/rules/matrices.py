"""Which leaves are matrices, and along which axes."""

import dataclasses
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from gradtx.core.trees.labels import Labels, as_labels
from gradtx.core.trees.layout import Layout, Path
from gradtx.numerics import gathered

_TABLE = re.compile(r"embed|^w[tp]e$", re.IGNORECASE)
_VECTOR = re.compile(r"(^|_)(bias|scale)$", re.IGNORECASE)
_LARGEST_WINDOW = 16


@dataclasses.dataclass(frozen=True)
class DimensionNumbers:
    """The axes of a leaf that are a matrix's inputs and outputs. Any others stack such matrices."""

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1

    def __post_init__(self) -> None:
        for name, axes in vars(self).items():
            vars(self)[name] = tuple(np.ravel(axes).tolist())

    def groups(self, ndim: int) -> list[list[int]]:
        """The axes that stack, those of the inputs, and those of the outputs."""
        inputs, outputs = ([a + ndim if a < 0 else a for a in axes] for axes in vars(self).values())
        stacking = [a for a in range(ndim) if a not in inputs + outputs]
        if sorted(stacking + inputs + outputs) != list(range(ndim)):
            raise ValueError(f"{self} does not fit an array of {ndim} axes.")
        return [stacking, inputs, outputs]

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The number of matrices, of their inputs, and of their outputs."""
        return tuple(math.prod(shape[a] for a in axes) for axes in self.groups(len(shape)))

    def split(self, x: Array) -> Array:
        """x as a stack of matrices, or as a matrix if there is one only."""
        count, *sides = self.sizes(x.shape)
        return gathered(x).transpose(self._order(x.ndim)).reshape([count] * (count > 1) + sides)

    def join(self, stack: Array, shape: tuple[int, ...]) -> Array:
        """The inverse of `split`."""
        order = self._order(len(shape))
        return stack.reshape([shape[a] for a in order]).transpose(np.argsort(order).tolist())

    def _order(self, ndim: int) -> list[int]:
        return [axis for axes in self.groups(ndim) for axis in axes]


@dataclasses.dataclass(frozen=True)
class MatrixAxes(Labels):
    """Labels each leaf with its `DimensionNumbers`, or with `False` if it is no matrix."""

    given: Labels | None = None
    guess: str = "any"
    """Without `given`: "any", "named" (more than two axes need a weight's name) or "plain"."""

    def resolve(self, layout: Layout, positions: Iterable[int], what: str) -> dict[int, Hashable]:
        positions = list(positions)
        given = self.given and self.given.resolve(layout, positions, what)
        labels: dict[int, Hashable] = {}
        for i in positions:
            shape = np.shape(layout.leaves[i])
            axes: Any = given[i] if given else self._guessed(layout.paths[i], shape)
            labels[i] = axes = len(shape) > 1 and 0 not in shape and axes
            try:
                axes is False or axes.groups(len(shape))
            except (ValueError, AttributeError):
                raise ValueError(f"{what}: {axes!r} does not fit {layout.describe(i)}.") from None
        return labels

    def _guessed(self, path: Path, shape: tuple[int, ...]) -> DimensionNumbers | bool:
        ndim, name = len(shape), path[-1] if path else ""
        if self.guess == "plain":
            return ndim == 2 and DimensionNumbers()
        is_table = name != "kernel" and any(map(_TABLE.search, path[-2:]))
        is_unknown = self.guess == "named" and ndim > 2 and name not in ("kernel", "weight")
        if is_table or is_unknown or _VECTOR.search(name):
            return False
        return ndim > 1 and _by_shape(shape, name == "weight", path[-2:] == ("out", "kernel"))


def _by_shape(shape: tuple[int, ...], outputs_first: bool, is_output: bool) -> DimensionNumbers:
    """Tells convolutions and attention heads from a stack of plain matrices."""
    ndim, (*leading, rows, columns) = len(shape), shape
    if outputs_first:
        is_convolution = ndim > 2 and max(shape[2:]) <= _LARGEST_WINDOW
        return DimensionNumbers(range(1, ndim), 0) if is_convolution else DimensionNumbers(-2, -1)
    if ndim > 3 and len(set(leading)) == 1 and leading[0] <= _LARGEST_WINDOW:
        return DimensionNumbers(range(ndim - 1), -1)
    if leading[-1:] == [rows * columns]:
        return DimensionNumbers(-3, (-2, -1))
    return DimensionNumbers(
        (-3, -2) if is_output and ndim > 2 and leading[-1] * rows == columns else -2, -1
    )


@dataclasses.dataclass(frozen=True)
class _Tidied:
    function: Any

    def __call__(self, params: Any) -> Any:
        return _tidy(self.function(params))


def _tidy(tree: Any) -> Any:
    """The tree with `False` for `None`, and our dimension numbers for optax's."""

    def is_axes(x: Any) -> bool:
        return hasattr(x, "reduction_axis")

    def convert(x: Any) -> Any:
        return DimensionNumbers(x.reduction_axis, x.output_axis) if is_axes(x) else x or False

    return jax.tree.map(convert, tree, is_leaf=lambda x: x is None or is_axes(x))


def as_matrix_axes(value: Any, guess: str = "any") -> MatrixAxes:
    """Takes `None`, dimension numbers, a prefix tree of them, a function, or `by_path`."""
    if value is None or isinstance(value, MatrixAxes):
        return value or MatrixAxes(None, guess)
    is_function = callable(value) and jax.tree.leaves(value) == [value]
    return MatrixAxes(as_labels(_Tidied(value) if is_function else _tidy(value)))
