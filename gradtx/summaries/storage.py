"""How many bytes of a state belong to each leaf of the params."""

import collections
from collections.abc import Iterator
from typing import Any

import jax

from gradtx.core.state import State
from gradtx.core.trees.layout import Layout
from gradtx.pytrees import PyTree


def size_in_bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def bytes_by_leaf(state: State, layout: Layout) -> collections.Counter[int]:
    """Counts every array at or below a leaf's place in any params-shaped tree of the state."""
    sizes: collections.Counter[int] = collections.Counter()
    for entry in [*state.links.values(), *_children(state.unrounded)]:
        for slot in _slots(entry, layout):
            sizes.update(dict(enumerate(map(size_in_bytes, slot))))
    return sizes


def _slots(node: PyTree, layout: Layout) -> Iterator[list[Any]]:
    """The params-shaped trees in `node`, each as a list of what it holds for each leaf."""
    # The innermost match wins: params named `mu` and `nu` have the shape of Adam's entry too.
    inner = [slot for child in _children(node) for slot in _slots(child, layout)]
    yield from inner
    if not inner:
        try:
            yield layout.treedef.flatten_up_to(node)
        except ValueError:
            return


def _children(node: PyTree) -> list[Any]:
    children = jax.tree.leaves(node, lambda x: x is not node)
    return [child for child in children if child is not node]
