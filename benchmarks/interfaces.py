"""clip + AdamW through each way of calling an optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import gradtx
from benchmarks.recipes import clipped, step_function
from benchmarks.timing import Run, Table, check_agreement, race, seconds
from benchmarks.trees import TREES, describe, random_tree

try:
    from flax import nnx
except ImportError:  # NNX can lag behind the newest JAX.
    nnx = None

SCAN_LENGTH = 4


def _wrapped(wrap):
    def build(lib, params, grads):
        tx = clipped(lib)
        return Run(wrap(step_function(lib, tx)), params, tx.init(params), grads)

    return build


def _donating(step):
    return jax.jit(step, donate_argnums=(0, 1))


def _scanned(step):
    def steps(params, state, grads):
        # A gradient that changes, so that none of the step's work can leave the loop.
        def body(carry, factor):
            return step(*carry, jax.tree.map(lambda g: g * factor, grads)), None

        return jax.lax.scan(body, (params, state), jnp.linspace(1, 2, SCAN_LENGTH))[0]

    return _donating(steps)


def _pmap(lib, params, grads):
    tx = clipped(lib)
    replicate = jax.pmap(lambda _, tree: tree, in_axes=(0, None))
    params, grads = (replicate(jnp.arange(jax.local_device_count()), t) for t in (params, grads))
    step = jax.pmap(step_function(lib, tx), donate_argnums=(0, 1))
    return Run(step, params, jax.pmap(tx.init)(params), grads)


def _sharded(lib, params, grads):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")

    def shard(leaf):
        spec = jax.P("x") if len(leaf) % mesh.size == 0 else jax.P()
        return jax.device_put(leaf, jax.NamedSharding(mesh, spec))

    return _wrapped(_donating)(lib, *jax.tree.map(shard, (params, grads)))


def _train_state(lib, params, grads):
    def step(params, state, grads):
        state = state.replace(params=params).apply_gradients(grads=grads)
        return state.params, state.replace(params=None)

    state = TrainState.create(apply_fn=None, params=params, tx=clipped(lib))
    return Run(_donating(step), params, state.replace(params=None), grads)


def _nnx(lib, params, grads):
    def as_model(tree):
        return nnx.List([nnx.Param(leaf) for leaf in jax.tree.leaves(tree)])

    def step(model, optimizer, grads):
        optimizer.update(model, grads)
        return model, optimizer

    model = as_model(params)
    optimizer = nnx.Optimizer(model, clipped(lib), wrt=nnx.Param)
    return Run(_donating(step), model, optimizer, nnx.state(as_model(grads)))


INTERFACES = {
    "no jit": _wrapped(lambda step: step),
    "jit": _wrapped(jax.jit),
    "jit, donating": _wrapped(_donating),
    f"scan of {SCAN_LENGTH} steps": _wrapped(_scanned),
    "pmap": _pmap,
    "sharded jit": _sharded,
    "Flax TrainState": _train_state,
} | ({"Flax NNX": _nnx} if nnx else {})


def run(tree, rounds):
    shapes = TREES[tree]
    table = Table(
        f"clip + AdamW by interface: {describe(tree)}",
        *("Interface", "gradtx ms", "optax ms", "optax ÷ gradtx"),
        *("gradtx first call s", "optax first call s"),
    )
    for name, build in INTERFACES.items():
        runs, first = {}, []
        for lib in (gradtx, optax):
            jax.clear_caches()
            runs[lib.__name__] = build(lib, random_tree(shapes, 0), random_tree(shapes, 1))
            first.append(seconds(runs[lib.__name__]))
        ms = race(runs, rounds, steps=3)
        start = build(optax, random_tree(shapes, 0), random_tree(shapes, 1)).params
        check_agreement(start, runs["gradtx"].params, runs["optax"].params, name)
        table.row(
            name,
            *(f"{ms[lib]:.1f}" for lib in runs),
            f"{ms['optax'] / ms['gradtx']:.2f}",
            *(f"{time:.1f}" for time in first),
        )
