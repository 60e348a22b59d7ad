"""Working on a stack of matrices with each matrix on one device."""

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.backend.cpu import after
from gradtx.backend.shards import explicit_spec, mesh_of

Stacks = dict[str, Array]
_ANY = jax.P.UNCONSTRAINED


def free_explicit_axes(mesh: Any) -> tuple[str, ...]:
    """The Explicit axes that no enclosing `vmap` is split along. Only `shard_map` tells them."""
    if not mesh.explicit_axes:
        return ()
    free: list[str] = []

    def look() -> None:
        free.extend(jax.sharding.get_abstract_mesh().manual_axes)

    # Newer versions of JAX refuse the call when no axis is free.
    with contextlib.suppress(ValueError):
        jax.eval_shape(jax.shard_map(look, mesh=mesh, in_specs=(), out_specs=None))
    return tuple(name for name in mesh.explicit_axes if name in free)


def with_auto_axes(function: Callable[[Any], Any], tree: Any, like: Any) -> Any:
    """`function(tree)`, with XLA choosing exchanges on Explicit axes too, and sharded `like`."""
    if not (axes := free_explicit_axes(mesh := mesh_of(tree))):
        return function(tree)
    specs = jax.tree.map(lambda x: jax.P(*explicit_spec(x)), like)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=axes)
        return automatic(tree, out_sharding=specs)


@jax.jit
def in_turn(stored: Any, earlier: list[Array]) -> Any:
    """Arrays that are in memory, whose readers wait for the `earlier` stacks."""
    # The barrier orders an accelerator's work. XLA for CPUs drops it too soon.
    stored, _ = lax.optimization_barrier((stored, earlier))
    corners = [x[0, 0, 0] for x in earlier]
    return jax.tree.map(lambda x: after(x, *corners), stored)


def fewest_axes(count: int, mesh: Any, axes: Sequence[str]) -> tuple[str, ...]:
    """The mesh axes that leave a device the fewest matrices, with the least padding."""

    def cost(names: tuple[str, ...]) -> tuple[int, int]:
        devices = math.prod(mesh.shape[name] for name in names)
        return math.ceil(count / devices), devices

    subsets = (itertools.combinations(axes, n) for n in range(len(axes) + 1))
    return min(itertools.chain.from_iterable(subsets), key=cost)


def map_over_devices(
    function: Callable[[Any, Stacks], Stacks],
    common: Any,
    pieces: Sequence[Stacks],
    axes: tuple[str, ...],
    by_rows: Container[str],
) -> Stacks:
    """`function(common, stacks)` on the pieces end to end, split between devices along `axes`.

    The stacks that are named in `by_rows` are split by rows on their way.
    """
    if not axes:
        return function(common, {k: jnp.concatenate([x[k] for x in pieces]) for k in pieces[0]})
    mesh, count = mesh_of(pieces), sum(len(next(iter(x.values()))) for x in pieces)
    devices = math.prod(mesh.shape[name] for name in axes)
    padding = -count % devices

    def route(name: str, stack: Array) -> list[Any]:
        """The specs between that of the leaves and that of the devices.

        The first lets one exchange serve the whole stack. XLA moves one mesh axis at a time.
        """
        first = [jax.P(None, _ANY, _ANY)] if len(pieces) > 1 or padding else []
        # With much padding, replicas would else each get a copy of it.
        if (name in by_rows or padding > count) and stack.shape[1] % devices == 0:
            first = [jax.P(None, axes, _ANY)]
        return [*first, *(jax.P(axes[:n], _ANY, _ANY) for n in range(1, len(axes)))]

    def moved(stack: Array, specs: list[Any]) -> Array:
        for spec in specs:
            stack = lax.with_sharding_constraint(stack, jax.NamedSharding(mesh, spec))
        return stack

    def sent(name: str) -> Array:
        xs = [piece[name] for piece in pieces]
        stack = jnp.concatenate([*xs, jnp.zeros_like(xs[0], shape=(padding, *xs[0].shape[1:]))])
        return moved(stack, route(name, stack))

    mapped = jax.shard_map(
        function,
        mesh=mesh,
        axis_names=set(mesh.auto_axes),
        in_specs=(jax.P(), jax.P(axes)),
        out_specs=jax.P(axes),
    )
    results = mapped(common, {k: sent(k) for k in pieces[0]})
    return {k: moved(x, route(k, x)[::-1])[:count] for k, x in results.items()}
