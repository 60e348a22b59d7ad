"""Where the state lies: split along mesh axes on which the params are whole, or on the host.

The driver places the state once, as it leaves a step, and XLA splits the arithmetic to match.
"""

import functools
import math
from collections.abc import Container
from typing import Any

import jax
from jax import Array

from gradtx.backend.propagation import passing_forward, split_like
from gradtx.backend.shards import explicit_spec, mesh_of
from gradtx.core.plan import Plan
from gradtx.core.storage.offload import to_host
from gradtx.core.storage.records import is_padded, padded
from gradtx.core.trees.layout import Leaves
from gradtx.pytrees import PyTree

_SMALLEST_PADDED = 256
# Only a traced function can leave axes unconstrained.
_constrained = jax.jit(jax.lax.with_sharding_constraint, static_argnums=1, inline=True)


class Placement:
    """What the `shard_state` and `offload_state` links of one transformation ask for."""

    def __init__(self, root: Plan) -> None:
        self._root = root
        plans = [plan for plan in root.walk() if plan.layout is root.layout][::-1]
        self._axes = {i: p.tx.state_axes for p in plans if p.tx.state_axes for i in p.leaves}

    def entries(self, entries: dict[Plan, Any]) -> dict[Plan, Any]:
        """Each transformation's entry in its place."""
        placed = dict(entries)
        for plan, entry in entries.items():
            outer = [each.tx for each in plan.ancestors()]
            axes = next((tx.state_axes for tx in reversed(outer) if tx.state_axes), ())
            offloads = any(tx.offloads for tx in outer)
            if entry is not None and (axes or offloads):
                store = functools.partial(self._stored, axes=axes, offloads=offloads)
                placed[plan] = plan.tx.map_slots(store, entry, plan)
        return placed

    def master_weights(self, trees: PyTree) -> PyTree:
        placed, offloaded = {}, self._root.leaves_with("offloads")
        for name, tree in trees.items() if self._axes or offloaded else ():
            view = self._root.layout.view(tree, f"{self._root.name}: the state")
            placed[name] = view.replace(
                {
                    i: self._stored(x, self._axes.get(i, ()), i in offloaded)
                    for i, x in view.present().items()
                }
            )
        return placed or trees

    def _stored(self, x: Array, axes: tuple[str, ...], offloads: bool) -> Any:
        x = self._placed(x, axes) if axes else x
        return to_host(x) if offloads else x

    def inputs(self, leaves: Leaves, sparse: Container[int]) -> Leaves:
        """Gradients or params as the links get them.

        Explicit axes insist that they are split like their state. On Auto axes they must not be,
        or XLA would pass the split back to the params of a loop.
        """
        ready = {}
        for i in (i for i in leaves if i in self._axes and i not in sparse):
            x, axes = leaves[i], self._axes[i]
            placed = self._placed(x, axes) if self._is_explicit(x, axes) else passing_forward(x)
            ready[i] = x if is_padded(placed) else placed
        return leaves | ready

    def updates(self, updates: Leaves, sparse: Container[int]) -> Leaves:
        """Updates with the params' sharding, to which they will not pass the state's on."""
        split = (i for i in updates if i in self._axes and i not in sparse)
        automatic = [i for i in split if not self._is_explicit(updates[i], self._axes[i])]
        return updates | {i: split_like(updates[i], self._root.layout.leaves[i]) for i in automatic}

    def _is_explicit(self, x: Array, axes: tuple[str, ...]) -> bool:
        return set(axes) <= set(self._mesh(x, axes).explicit_axes)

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
        # Other Auto mesh axes may be splitting the array's other axes.
        others = jax.P.UNCONSTRAINED if set(mesh.auto_axes) - set(axes) else None
        spec = [axes if n == axis else others for n in range(x.ndim)]
        return _constrained(padded(x, shape), jax.NamedSharding(mesh, jax.P(*spec)))

    def _mesh(self, x: Array, axes: tuple[str, ...]) -> Any:
        mesh = mesh_of(x)
        mesh = mesh_of(self._root.layout.leaves) if mesh.empty else mesh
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
