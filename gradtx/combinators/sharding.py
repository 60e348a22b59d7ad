"""Optimizers on several devices."""

from collections.abc import Hashable
from dataclasses import KW_ONLY
from typing import Any

import jax
from jax import lax

from gradtx.core.labels import optional_mask
from gradtx.core.module import static
from gradtx.core.parts import Shards
from gradtx.core.scope import Scope
from gradtx.core.transformation import Wrapper
from gradtx.numerics.shards import mesh_axes, varying


def _as_axes(axis: Any) -> tuple[Hashable, ...]:
    if axis is None:
        raise ValueError("must be the name of a mesh axis, or a tuple of names, got None.")
    return mesh_axes(axis)


class across_shards(Wrapper):
    """Inside `shard_map` or `pmap`, gives the result that `inner` has on one device.

    Norms and skipped steps then cover all shards. A link that needs more of a leaf than its sums
    raises an error. Elsewhere the leaves are whole, and this changes nothing.

    Args:
        inner: The transformation.
        axis: The axis that the leaves are split along, or a tuple of axes. Along any other they
            are separate replicas, so `()` keeps all reductions on their own device.
        replicated: A mask of the leaves that every device has whole. `shard_map` knows that by
            itself; `pmap`, and `shard_map` with `check_vma=False`, do not.
    """

    axis: Any = static(convert=_as_axes)
    _: KW_ONLY
    replicated: Any = static(None, convert=optional_mask)

    def routes(self, scope: Scope) -> list[Scope]:
        axes = frozenset(name for name in self.axis if _is_mapped(name, scope))
        typed = any(varying(lax.axis_index(name)) for name in axes)
        whole = frozenset() if self.replicated is None else scope.masked(self.replicated)
        outer = scope.shards
        declared = dict(outer.declared or {})
        for i in scope.members - whole:
            own = axes & outer.varying.get(i, frozenset()) if typed else axes
            declared[i] = own | declared.get(i, frozenset())
        return [scope.replace(shards=Shards(outer.varying, declared, typed or outer.typed))]


def _is_mapped(name: Hashable, scope: Scope) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.manual_axes and name not in mesh.axis_names:
            raise scope.error(
                f"there is no axis {name!r} here, only {list(mesh.axis_names)}."
            ) from None
        return False
    return True


class shard_state(Wrapper):
    """Splits `inner`'s state between the devices along a mesh axis: ZeRO-1 (Rajbhandari, 2020).

    Each device updates its part, and the updates are gathered, so the params keep their sharding.
    It works without `jit` and under it, on params that lie on a mesh. `axis` may be a tuple.
    """

    axis: Any = static(convert=_as_axes)

    @property
    def state_axes(self) -> tuple[str, ...]:
        return self.axis
