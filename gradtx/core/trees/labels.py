"""Masks and labels: trees, prefixes, functions and path patterns, all resolved to leaves."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from gradtx.core.trees.layout import Layout

Pattern = str | re.Pattern[str]


class Labels:
    """A hashable description of which label each leaf has."""

    @property
    def has_function(self) -> bool:
        """Whether it calls a user's function, whose answer no cache may keep."""
        return any(isinstance(x, Labels) and x.has_function for x in vars(self).values())

    def resolve(self, layout: Layout, positions: Iterable[int], what: str) -> dict[int, Hashable]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class _TreeLabels(Labels):
    treedef: Any
    leaves: tuple[Hashable, ...]

    def resolve(self, layout: Layout, positions: Iterable[int], what: str) -> dict[int, Hashable]:
        return layout.spread(Layout(self.treedef.unflatten(self.leaves)), positions, what)

    def __repr__(self) -> str:
        return repr(self.treedef.unflatten(self.leaves))


@dataclasses.dataclass(frozen=True)
class _FunctionLabels(Labels):
    function: Callable[[Any], Any]

    has_function = True

    def resolve(self, layout: Layout, positions: Iterable[int], what: str) -> dict[int, Hashable]:
        with jax.ensure_compile_time_eval():
            tree = self.function(layout.tree)
        try:
            labels = _from_tree(tree)
        except ValueError as error:
            raise ValueError(f"{what} {error}") from None
        return labels.resolve(layout, positions, what)

    def __repr__(self) -> str:
        return repr(self.function)


@dataclasses.dataclass(frozen=True)
class ResolvedLabels(Labels):
    """What a function has answered for one tree, by position."""

    items: tuple[tuple[int, Hashable], ...]

    def resolve(self, layout: Layout, positions: Iterable[int], what: str) -> dict[int, Hashable]:
        return dict(self.items)


@dataclasses.dataclass(frozen=True)
class PathLabels(Labels):
    patterns: tuple[tuple[Pattern, Hashable], ...]
    default: Hashable

    def resolve(self, layout: Layout, positions: Iterable[int], what: str) -> dict[int, Hashable]:
        # A pattern may be meant for a leaf that `optax.masked` has taken out.
        paths = ["/".join(path) for path in (*layout.paths, *layout.absent)]
        labels: dict[int, Hashable] = {}
        for pattern, label in self.patterns:
            matched = dict.fromkeys(_matching(pattern, paths), label)
            if paths and not matched:
                raise ValueError(
                    f"{what} has the pattern {pattern!r}, which matches no leaf. "
                    f"Paths look like {paths[:3]}."
                )
            labels = matched | labels
        resolved = {i: labels.get(i, self.default) for i in positions}
        for i, label in resolved.items():
            if label is None:
                raise ValueError(f"{what} has no pattern for {layout.describe(i)}, and no default.")
        return resolved

    def numbered(self) -> tuple[tuple[Any, ...], Labels]:
        """The labels, and the same patterns with each label's index in its place."""
        values = (
            *(label for _, label in self.patterns),
            *[self.default] * (self.default is not None),
        )
        patterns = tuple((pattern, n) for n, (pattern, _) in enumerate(self.patterns))
        return values, PathLabels(patterns, None if self.default is None else len(patterns))

    def __repr__(self) -> str:
        return f"by_path({dict(self.patterns)!r}, default={self.default!r})"


def by_path(patterns: Mapping[Pattern, Any], default: Any = None) -> Labels:
    """Gives leaves a label, a bool or a value by their paths, such as `encoder/layers/0/bias`.

    A string is a glob that matches any run of whole path components, so `"bias"` takes every bias
    and `"encoder"` everything below it. Brackets stand for themselves if a path has them, and else
    for a set of characters. A compiled regular expression is searched for in the path.

    Args:
        patterns: A dict from patterns to labels, bools, or the values of a hyperparameter. The
            first pattern that matches wins. One that matches no leaf is an error.
        default: The label of the other leaves. Without one, every leaf must match.

    Returns:
        A value for any argument that takes a mask, labels, or a hyperparameter for each leaf.

    Examples:
        >>> decayed = gradtx.by_path({"bias": False, "norm*": False}, default=True)
        >>> tx = gradtx.adamw(1e-3, mask=decayed)
    """
    return PathLabels(tuple(patterns.items()), default)


def as_labels(labels: Any) -> Labels:
    """A tree, prefix, function or `by_path` as `Labels`."""
    if isinstance(labels, Labels):
        return labels
    # A callable that holds labels, such as an Equinox module, is a tree.
    is_tree = any(not callable(leaf) for leaf in jax.tree.leaves(labels))
    if callable(labels) and (isinstance(labels, jax.tree_util.Partial) or not is_tree):
        return _FunctionLabels(labels)
    return _from_tree(labels)


def as_mask(mask: Any) -> Labels:
    """Like `as_labels`, but bare patterns, one or several, select the leaves that they match."""
    patterns = mask if isinstance(mask, list | tuple | set | frozenset) else [mask]
    if all(isinstance(pattern, str | re.Pattern) for pattern in patterns):
        return by_path(dict.fromkeys(sorted(patterns, key=str), True), default=False)
    return as_labels(mask)


def optional_mask(mask: Any) -> Labels | None:
    return None if mask is None else as_mask(mask)


def _from_tree(tree: Any) -> Labels:
    leaves, treedef = jax.tree.flatten(tree)
    return _TreeLabels(treedef, tuple(map(_as_label, leaves)))


def _as_label(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.core.Tracer):
        raise ValueError("decides the state's structure, so it cannot depend on traced values.")
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return leaf
    if leaf.ndim:
        raise ValueError(f"takes one value for a whole leaf, got an array of shape {leaf.shape}.")
    return leaf.item()


def _matching(pattern: Pattern, paths: list[str]) -> list[int]:
    if isinstance(pattern, re.Pattern):
        return [i for i, path in enumerate(paths) if pattern.search(path)]
    glob = f"*/{pattern.removeprefix('*/').strip('/')}/*"
    literal, as_sets = (
        [i for i, path in enumerate(paths) if fnmatch.fnmatchcase(f"/{path}/", reading)]
        for reading in (glob.replace("[", "[[]"), glob)
    )
    return literal or as_sets
