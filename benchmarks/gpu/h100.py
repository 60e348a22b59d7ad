"""Compiling for H100s without having one. It needs the extra `h100`."""

import functools
import math
from pathlib import Path

import jax
from jax.experimental import topologies


@functools.cache
def devices():
    jax.devices()  # loads the plugin
    card = Path(__file__).with_name("h100_sxm.txtpb").read_text()
    return topologies.get_topology_desc("", "cuda", target_config=card, topology="1x1x8").devices


def mesh(kind=jax.sharding.AxisType.Auto, **sizes):
    """A mesh of H100s, such as `mesh(data=4, model=2)`. The default has one card."""
    sizes = sizes or {"x": 1}
    shape, count = tuple(sizes.values()), math.prod(sizes.values())
    return jax.make_mesh(shape, tuple(sizes), (kind,) * len(sizes), devices=devices()[:count])


def placed(shapes, dtype, mesh, spec=lambda shape: jax.P()):
    """Abstract arrays on a mesh, from a tree of shapes."""

    def abstract(shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec(shape)))

    return jax.tree.map(abstract, shapes, is_leaf=lambda x: isinstance(x, tuple))


def initial_state(tx, params, follow_params=False):
    """The abstract state, placed as a compiled `init` leaves it.

    Under `jit`, optax's would be replicated. With `follow_params`, it is split as without `jit`.
    """
    lowered, first = jax.jit(tx.init, keep_unused=True).lower(params), jax.tree.leaves(params)[0]
    if follow_params or first.sharding.mesh.size == 1:
        # In the benchmarks, a leaf's shape decides its sharding.
        known, whole = (
            {x.shape: x.sharding for x in jax.tree.leaves(params)},
            first.sharding.update(spec=jax.P()),
        )
        shardings = jax.tree.map(lambda x: known.get(x.shape, whole), lowered.out_info)
    else:
        shardings = lowered.compile().output_shardings
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        lowered.out_info,
        shardings,
    )


def compiled(step, params, state, *others):
    """`params, state = step(params, state, *others)`, with both donated."""
    return jax.jit(step, donate_argnums=(0, 1)).lower(params, state, *others).compile()
