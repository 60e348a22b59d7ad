"""State with one number for each leaf, held in one vector: far cheaper than a scalar a leaf."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from gradtx.core.layout import Layout
from gradtx.numerics import reread

T = TypeVar("T")


class Spread(NamedTuple):
    """A vector, and for some leaves their index into it and their element of it."""

    vector: Array
    indices: dict[int, Array]
    each: dict[int, Array]


def vector_length(layout: Layout) -> int:
    # Orbax refuses an array with no elements.
    return max(len(layout.leaves), 1)


def among(members: Iterable[int], vector: Array, layout: Layout, owner: str) -> np.ndarray:
    """Which of a stored vector's elements belong to `members`."""
    if len(vector) != vector_length(layout):
        raise ValueError(
            f"{owner}: the state is for a tree of {len(vector)} leaves, but this one has "
            f"{len(layout.leaves)}. If None stands for a subtree, pass the params too."
        )
    return np.isin(np.arange(len(vector)), list(members))


def leaf_indices(members: Iterable[int]) -> dict[int, Array]:
    # An index that XLA cannot see lets leaves of one shape share their compiled kernels.
    return {i: reread(np.uint32(i)) for i in members}


def spread(vector: Array, members: Iterable[int]) -> Spread:
    indices = leaf_indices(members)
    return Spread(vector, indices, {i: pick(vector, index) for i, index in indices.items()})


@jax.jit
def pick(tree: T, index: Array) -> T:
    """One leaf's element of each vector in `tree`."""
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False) if x.ndim else x, tree
    )
