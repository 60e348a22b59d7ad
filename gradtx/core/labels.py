"""Masks and labels: trees, prefixes, functions and path patterns, all resolved to leaves."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from gradtx.core.layout import Layout

Pattern = str | re.Pattern[str]


class Labels:
    """A hashable description of which label each leaf has."""

    def resolve(self, layout: Layout, members: Iterable[int], what: str) -> dict[int, Hashable]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class _TreeLabels(Labels):
    treedef: Any
    leaves: tuple[Hashable, ...]

    def resolve(self, layout: Layout, members: Iterable[int], what: str) -> dict[int, Hashable]:
        return layout.spread(Layout(self.treedef.unflatten(self.leaves)), members, what)

    def __repr__(self) -> str:
        return repr(self.treedef.unflatten(self.leaves))


@dataclasses.dataclass(frozen=True)
class _FunctionLabels(Labels):
    function: Callable[[Any], Any]

    def resolve(self, layout: Layout, members: Iterable[int], what: str) -> dict[int, Hashable]:
        with jax.ensure_compile_time_eval():
            tree = self.function(layout.tree)
        try:
            labels = _from_tree(tree)
        except ValueError as error:
            raise ValueError(f"{what} {error}") from None
        return labels.resolve(layout, members, what)

    def __repr__(self) -> str:
        return repr(self.function)


@dataclasses.dataclass(frozen=True)
class _PathLabels(Labels):
    patterns: tuple[tuple[Pattern, Hashable], ...]
    default: Hashable

    def resolve(self, layout: Layout, members: Iterable[int], what: str) -> dict[int, Hashable]:
        paths = ["/".join(path) for path in layout.paths]
        labels: dict[int, Hashable] = {}
        for pattern, label in self.patterns:
            matched = {i: label for i, path in enumerate(paths) if _matches(pattern, path)}
            if paths and not matched:
                raise ValueError(
                    f"{what} has the pattern {pattern!r}, which matches no leaf. "
                    f"Paths look like {paths[:3]}."
                )
            labels = matched | labels
        resolved = {i: labels.get(i, self.default) for i in members}
        for i, label in resolved.items():
            if label is None:
                raise ValueError(f"{what} has no pattern for {layout.describe(i)}, and no default.")
        return resolved

    def __repr__(self) -> str:
        return f"by_path({dict(self.patterns)!r}, default={self.default!r})"


def by_path(patterns: Mapping[Pattern, Hashable], default: Hashable = None) -> Labels:
    """Labels or masks leaves by their paths, which look like `encoder/layers/0/bias`.

    A string is a glob that matches any run of whole path components, so `"bias"` takes every bias
    and `"encoder"` everything below it. A compiled regular expression is searched for in the path.
    The first pattern that matches wins; one that matches no leaf is an error.

    >>> decayed = gradtx.by_path({"bias": False, "norm*": False}, default=True)
    >>> tx = gradtx.adamw(1e-3, mask=decayed)
    """
    return _PathLabels(tuple(patterns.items()), default)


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
    if patterns and all(isinstance(pattern, str | re.Pattern) for pattern in patterns):
        return by_path(dict.fromkeys(patterns, True), default=False)
    return as_labels(mask)


def labelled(default: Any, convert: Callable[[Any], Labels | None]) -> Any:
    """Declares a rule's field that holds `Labels`. Its maths sees the leaf's own label."""
    metadata = {"static": True, "convert": convert, "labels": True}
    return dataclasses.field(default=default, metadata=metadata)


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


def _matches(pattern: Pattern, path: str) -> bool:
    if isinstance(pattern, re.Pattern):
        return pattern.search(path) is not None
    return fnmatch.fnmatchcase(f"/{path}/", f"*/{pattern.removeprefix('*/').strip('/')}/*")
