"""Splitting the state along mesh axes on which the params are whole.

The driver places the state once, as it leaves a step, and XLA splits the arithmetic to match.
"""

import math
from typing import Any

import jax
from jax import Array

from gradtx.core.link import Link, Node
from gradtx.core.reach import Reach
from gradtx.core.scope import Leaves, Scope
from gradtx.core.storage import is_padded, padded
from gradtx.numerics.shards import explicit_spec
from gradtx.tree import PyTree

_SMALLEST_PADDED = 256
_ANY = jax.P.UNCONSTRAINED


class Placement:
    """What the `shard_state` links of one transformation ask for."""

    def __init__(self, links: Reach, scope: Scope) -> None:
        self._scope = scope
        self._axes = {i: link.state_axes for link, its in links if link.state_axes for i in its}
        self._has_odd_slots = any(link.has_odd_slots for link, _ in links)

    def node(self, link: Link, node: Node, axes: tuple[str, ...] = ()) -> Node:
        """The node of a link, with the state in its place."""
        axes = link.state_axes or axes
        parts = tuple(self.node(*pair, axes) for pair in zip(link.parts, node.parts, strict=True))
        if not axes or node.own is None:
            return Node(node.own, parts)
        return Node(link.map_bulk(lambda x: self._placed(x, axes), node.own, self._scope), parts)

    def unrounded(self, trees: PyTree) -> PyTree:
        """`State.unrounded` in its place."""
        if not self._axes:
            return trees
        views = {name: self._scope.stored(tree) for name, tree in trees.items()}
        return {
            name: view.replace(
                {i: self._placed(view[i], x) for i, x in self._axes.items() if view[i] is not None}
            )
            for name, view in views.items()
        }

    def inputs(self, leaves: Leaves) -> Leaves:
        """Gradients or params as the links get them.

        Explicit axes insist that they are split like their state. On Auto axes they must not be,
        or XLA would pass the split back to the params of a loop.
        """
        ready = {}
        for i in (self._axes.keys() - self._scope.rows.keys()) & leaves.keys():
            x, axes = leaves[i], self._axes[i]
            is_explicit = set(axes) <= set(self._mesh(x, axes).explicit_axes)
            placed = self._placed(x, axes) if is_explicit else self._whole(x, axes)
            ready[i] = x if is_padded(placed) else placed
        return leaves | ready

    def updates(self, updates: Leaves) -> Leaves:
        """Updates that will not pass the state's sharding on to the params."""
        split = (self._axes.keys() - self._scope.rows.keys()) & updates.keys()
        return updates | {i: self._whole(updates[i], self._axes[i]) for i in split}

    def _placed(self, x: Array, axes: tuple[str, ...]) -> Any:
        mesh = self._mesh(x, axes)
        spec = list(explicit_spec(x))
        taken = jax.tree.leaves(spec)
        if not (axes := tuple(name for name in axes if name not in taken)):
            return x
        axis, shape = _plan(x, math.prod(mesh.shape[name] for name in axes))
        if axis is None:
            return x
        if set(axes) <= set(mesh.explicit_axes):
            spec[axis] = axes
            sharding = jax.NamedSharding(mesh, jax.P(*spec))
            return jax.reshard(padded(x, shape), sharding)
        sharding = jax.NamedSharding(mesh, jax.P(*_one_axis(x, axis, axes, self._free(mesh, axes))))
        return jax.lax.with_sharding_constraint(padded(x, shape), sharding)

    def _whole(self, update: Array, axes: tuple[str, ...]) -> Array:
        mesh = self._mesh(update, axes)
        if set(axes) <= set(mesh.explicit_axes):
            return update
        axis, _ = _plan(update, math.prod(mesh.shape[name] for name in axes))
        # A slot of another shape may have put the mesh axis on any axis of the update.
        others = None if self._has_odd_slots else self._free(mesh, axes)
        spec = jax.P(*_one_axis(update, axis, None, others))
        return jax.lax.with_sharding_constraint(update, jax.NamedSharding(mesh, spec))

    def _free(self, mesh: Any, axes: tuple[str, ...]) -> Any:
        """The spec of an array's other axes, which other Auto mesh axes may be splitting."""
        return _ANY if set(mesh.auto_axes) - set(axes) else None

    def _mesh(self, x: Array, axes: tuple[str, ...]) -> Any:
        leaves = (leaf for leaf in (x, *self._scope.layout.leaves) if isinstance(leaf, Array))
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in leaves)
        mesh = next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
        if set(axes) & set(mesh.manual_axes):
            raise self._scope.error(
                "shard_state works under jit, and not inside shard_map or pmap, where each device "
                "holds just the state that it is given."
            )
        if not any(set(axes) <= set(kind) for kind in (mesh.explicit_axes, mesh.auto_axes)):
            raise self._scope.error(
                f"shard_state needs the params on a mesh with the axes {list(axes)}, of one type, "
                f"but theirs has {list(mesh.axis_names)}. Place them with jax.device_put."
            )
        return mesh


def _one_axis(x: Array, axis: int | None, entry: Any, others: Any) -> list[Any]:
    return [entry if n == axis else others for n in range(x.ndim)]


def _plan(x: Array, parts: int) -> tuple[int | None, tuple[int, ...]]:
    """The axis of x to split, if any, and the shape to store it in.

    The shape is the same for most numbers of parts, so that a checkpoint fits other meshes.
    """
    free = [n for n, entry in enumerate(explicit_spec(x)) if entry is None and x.shape[n]]
    is_small = x.size < _SMALLEST_PADDED
    multiple = parts if is_small else math.lcm(parts, 4)
    even = [n for n in free if x.shape[n] % multiple == 0]
    if even or is_small or not free:
        return next(iter(even), None), x.shape
    axis = max(free, key=x.shape.__getitem__)
    multiple = math.lcm(multiple, 2 ** max(x.shape[axis].bit_length() - 7, 0))
    longer = math.ceil(x.shape[axis] / multiple) * multiple
    return axis, (*x.shape[:axis], longer, *x.shape[axis + 1 :])
