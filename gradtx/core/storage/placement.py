"""Splitting the state along mesh axes on which the params are whole.

The driver places the state once, as it leaves a step, and XLA splits the arithmetic to match.
"""

import functools
import math
from collections.abc import Container
from typing import Any

import jax
from jax import Array

from gradtx.backend.shards import explicit_spec
from gradtx.core.plan import Plan
from gradtx.core.storage.records import is_padded, padded
from gradtx.core.trees.layout import Leaves
from gradtx.tree import PyTree

_SMALLEST_PADDED = 256
_ANY = jax.P.UNCONSTRAINED
# Only a traced function can leave axes unconstrained.
_constrained = jax.jit(jax.lax.with_sharding_constraint, static_argnums=1, inline=True)


class Placement:
    """What the `shard_state` links of one transformation ask for."""

    def __init__(self, root: Plan) -> None:
        self._root = root
        plans = [plan for plan in root.walk() if plan.layout is root.layout][::-1]
        self._axes = {i: p.tx.state_axes for p in plans if p.tx.state_axes for i in p.leaves}
        self._reshapes = any(plan.tx.reshapes_state for plan in root.walk())

    def entries(self, entries: dict[Plan, Any]) -> dict[Plan, Any]:
        """Each transformation's entry in its place."""
        placed = dict(entries)
        for plan, entry in entries.items():
            axes = [each.tx.state_axes for each in plan.ancestors() if each.tx.state_axes]
            if axes and entry is not None:
                place = functools.partial(self._placed, axes=axes[-1])
                placed[plan] = plan.tx.map_slots(place, entry, plan)
        return placed

    def master_weights(self, trees: PyTree) -> PyTree:
        placed = {}
        for name, tree in trees.items() if self._axes else ():
            view = self._root.layout.view(tree, f"{self._root.name}: the state")
            split = view.present().keys() & self._axes.keys()
            placed[name] = view.replace({i: self._placed(view[i], self._axes[i]) for i in split})
        return placed or trees

    def inputs(self, leaves: Leaves, sparse: Container[int]) -> Leaves:
        """Gradients or params as the links get them.

        Explicit axes insist that they are split like their state. On Auto axes they must not be,
        or XLA would pass the split back to the params of a loop.
        """
        ready = {}
        for i in (i for i in leaves if i in self._axes and i not in sparse):
            x, axes = leaves[i], self._axes[i]
            is_explicit = set(axes) <= set(self._mesh(x, axes).explicit_axes)
            placed = self._placed(x, axes) if is_explicit else self._replicated(x, axes)
            ready[i] = x if is_padded(placed) else placed
        return leaves | ready

    def updates(self, updates: Leaves, sparse: Container[int]) -> Leaves:
        """Updates that will not pass the state's sharding on to the params."""
        split = [i for i in updates if i in self._axes and i not in sparse]
        return updates | {i: self._replicated(updates[i], self._axes[i]) for i in split}

    def _placed(self, x: Array, axes: tuple[str, ...]) -> Any:
        mesh = self._mesh(x, axes)
        spec = list(explicit_spec(x))
        taken = jax.tree.leaves(spec)
        if not (axes := tuple(name for name in axes if name not in taken)):
            return x
        axis, shape = _split_axis(x, math.prod(mesh.shape[name] for name in axes))
        if axis is None:
            return x
        if set(axes) <= set(mesh.explicit_axes):
            spec[axis] = axes
            sharding = jax.NamedSharding(mesh, jax.P(*spec))
            return jax.reshard(padded(x, shape), sharding)
        sharding = jax.NamedSharding(mesh, jax.P(*_one_axis(x, axis, axes, self._free(mesh, axes))))
        return _constrained(padded(x, shape), sharding)

    def _replicated(self, update: Array, axes: tuple[str, ...]) -> Array:
        mesh = self._mesh(update, axes)
        if set(axes) <= set(mesh.explicit_axes):
            return update
        axis, _ = _split_axis(update, math.prod(mesh.shape[name] for name in axes))
        # A slot of another shape may have put the mesh axis on any axis of the update.
        others = None if self._reshapes else self._free(mesh, axes)
        spec = jax.P(*_one_axis(update, axis, None, others))
        return _constrained(update, jax.NamedSharding(mesh, spec))

    def _free(self, mesh: Any, axes: tuple[str, ...]) -> Any:
        """The spec of an array's other axes, which other Auto mesh axes may be splitting."""
        return _ANY if set(mesh.auto_axes) - set(axes) else None

    def _mesh(self, x: Array, axes: tuple[str, ...]) -> Any:
        leaves = (leaf for leaf in (x, *self._root.layout.leaves) if isinstance(leaf, Array))
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in leaves)
        mesh = next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
        if set(axes) & set(mesh.manual_axes):
            raise self._root.error(
                "shard_state works under jit, and not inside shard_map or pmap, where each device "
                "holds just the state that it is given."
            )
        if not any(set(axes) <= set(kind) for kind in (mesh.explicit_axes, mesh.auto_axes)):
            raise self._root.error(
                f"shard_state needs the params on a mesh with the axes {list(axes)}, of one type, "
                f"but theirs has {list(mesh.axis_names)}. Place them with jax.device_put."
            )
        return mesh


def _one_axis(x: Array, axis: int | None, entry: Any, others: Any) -> list[Any]:
    return [entry if n == axis else others for n in range(x.ndim)]


def _split_axis(x: Array, parts: int) -> tuple[int | None, tuple[int, ...]]:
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
