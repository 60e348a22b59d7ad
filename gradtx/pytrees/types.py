"""What annotations need to say about pytrees."""

from typing import Any

import jax

PyTree = Any


def flatten(tree: PyTree, is_leaf: Any = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose second result has a type that mypy cannot read."""
    return jax.tree.flatten(tree, is_leaf)
