"""The nearest point in a set, with all leaves of a tree taken as one vector."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from gradtx.docstrings import complete
from gradtx.numerics import safe_divide, shrinkage, sign, widen
from gradtx.pytrees import PyTree, vdot
from gradtx.pytrees import arithmetic as trees

__all__ = [
    "projection_box",
    "projection_halfspace",
    "projection_hypercube",
    "projection_hyperplane",
    "projection_l1_ball",
    "projection_l1_sphere",
    "projection_l2_ball",
    "projection_l2_sphere",
    "projection_linf_ball",
    "projection_non_negative",
    "projection_simplex",
    "projection_vector",
]


def projection_box(tree: PyTree, lower: PyTree, upper: PyTree) -> PyTree:
    """Returns the nearest point with lower ≤ x ≤ upper.

    Args:
        lower: A number, or a tree that is a prefix of `tree`.
        upper: The upper bound, in the same form.
    """
    bounds = (jax.tree.broadcast(bound, tree) for bound in (lower, upper))
    return jax.tree.map(jnp.clip, tree, *bounds)


def projection_non_negative(tree: PyTree) -> PyTree:
    """Returns the nearest point with x ≥ 0."""
    return jax.tree.map(jax.nn.relu, tree)


def projection_hypercube(tree: PyTree, scale: Any = 1) -> PyTree:
    """Returns the nearest point with 0 ≤ x ≤ scale."""
    return projection_box(tree, 0, scale)


def projection_linf_ball(tree: PyTree, scale: Any = 1) -> PyTree:
    """Returns the nearest point with max|x| ≤ scale."""
    return projection_box(tree, -scale, scale)


def projection_simplex(tree: PyTree, scale: Any = 1) -> PyTree:
    """Returns the nearest point with x ≥ 0 and Σx = scale.

    Examples:
        >>> print(gradtx.projections.projection_simplex(jnp.array([1.0, 0.5, -1.0])))
        [0.75 0.25 0.  ]
    """
    vector, unravel = ravel_pytree(jax.tree.map(lambda x: widen(jnp.asarray(x) * 1.0), tree))
    vector -= vector.max()
    falling = -jnp.sort(-jax.lax.stop_gradient(vector))
    # Each prefix of the sorted elements proposes a threshold, and the true one is the highest.
    proposals = (jnp.cumsum(falling) - scale) / jnp.arange(1, len(vector) + 1, dtype=vector.dtype)
    kept = vector >= falling[jnp.argmax(proposals)]
    threshold = (jnp.sum(vector, where=kept) - scale) / jnp.sum(kept, dtype=vector.dtype)
    return _in_types_of(tree, unravel(jnp.where(kept | jnp.isnan(vector), vector - threshold, 0)))


def projection_l1_sphere(tree: PyTree, scale: Any = 1) -> PyTree:
    """Returns the nearest point with Σ|x| = scale."""
    sizes = projection_simplex(jax.tree.map(jnp.abs, tree), scale)
    return jax.tree.map(lambda x, size: jnp.where(x == 0, size, sign(x) * size), tree, sizes)


def projection_l1_ball(tree: PyTree, scale: Any = 1) -> PyTree:
    """Returns the nearest point with Σ|x| ≤ scale."""
    return trees.where(trees.norm(tree, 1) <= scale, tree, projection_l1_sphere(tree, scale))


def projection_l2_sphere(tree: PyTree, scale: Any = 1) -> PyTree:
    """Returns the nearest point with ‖x‖ = scale. The origin, which has no single one, stays."""
    return _in_types_of(tree, trees.scale(safe_divide(scale, trees.norm(tree)), tree))


def projection_l2_ball(tree: PyTree, scale: Any = 1) -> PyTree:
    """Returns the nearest point with ‖x‖ ≤ scale."""
    norm = trees.norm(tree)
    return _in_types_of(tree, trees.scale(shrinkage(norm, scale, norm > scale), tree))


def projection_vector(x: PyTree, a: PyTree) -> PyTree:
    """Returns the nearest real multiple of a."""
    return _in_types_of(x, trees.scale(-_offset(x, a, 0), a))


def projection_hyperplane(x: PyTree, a: PyTree, b: Any) -> PyTree:
    """Returns the nearest point with ⟨a, x⟩ = b."""
    return _in_types_of(x, trees.add_scale(x, _offset(x, a, b), a))


def projection_halfspace(x: PyTree, a: PyTree, b: Any) -> PyTree:
    """Returns the nearest point with ⟨a, x⟩ ≤ b."""
    return _in_types_of(x, trees.add_scale(x, jnp.minimum(_offset(x, a, b), 0), a))


def _offset(x: PyTree, a: PyTree, b: Any) -> Array:
    """The multiple of a that takes x to the hyperplane."""
    return safe_divide(b - vdot(a, x), vdot(a, a))


def _in_types_of(given: PyTree, result: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: y.astype(jnp.result_type(x, 1.0)), given, result)


complete(
    globals(),
    a="A tree like x.",
    b="A number.",
    scale="The size of the set.",
    tree="The point x, as a pytree.",
    x="The point, as a pytree.",
)
