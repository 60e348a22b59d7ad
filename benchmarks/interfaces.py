"""A recipe through each way of calling an optimizer."""

import statistics

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import gradtx
from benchmarks.recipes import RECIPES, step_function
from benchmarks.timing import Run, Table, check_agreement, race, seconds
from benchmarks.trees import TREES, describe, random_tree

try:
    from flax import nnx
except ImportError:  # NNX can lag behind the newest JAX.
    nnx = None

SCAN_LENGTH = 4


def _wrapped(wrap):
    def build(lib, tx, params, grads):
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


def _pmap(lib, tx, params, grads):
    replicate = jax.pmap(lambda _, tree: tree, in_axes=(0, None))
    params, grads = (replicate(jnp.arange(jax.local_device_count()), t) for t in (params, grads))
    step = jax.pmap(step_function(lib, tx), donate_argnums=(0, 1))
    return Run(step, params, jax.pmap(tx.init)(params), grads)


def _sharded(lib, tx, params, grads):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")

    def shard(leaf):
        spec = jax.P("x") if len(leaf) % mesh.size == 0 else jax.P()
        return jax.device_put(leaf, jax.NamedSharding(mesh, spec))

    return _wrapped(_donating)(lib, tx, *jax.tree.map(shard, (params, grads)))


def _train_state(lib, tx, params, grads):
    def step(params, state, grads):
        state = state.replace(params=params).apply_gradients(grads=grads)
        return state.params, state.replace(params=None)

    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    return Run(_donating(step), params, state.replace(params=None), grads)


def _nnx(lib, tx, params, grads):
    def as_model(tree):
        return nnx.List([nnx.Param(leaf) for leaf in jax.tree.leaves(tree)])

    def step(model, optimizer, grads):
        optimizer.update(model, grads)
        return model, optimizer

    model = as_model(params)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    return Run(_donating(step), model, optimizer, nnx.state(as_model(grads)))


def _equinox(lib, tx, params, grads):
    @eqx.filter_jit(donate="all-except-first")
    def step(grads, model, state):
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    return Run(
        lambda model, state, grads: step(grads, model, state), params, tx.init(params), grads
    )


def _unrolled(lib, tx, params, grads):
    """A run with no derivative, through `meta.unroll` or a scan, on a loss that is nearly free."""

    def loss(params, factor):
        return factor * sum(map(jnp.sum, jax.tree.leaves(jax.tree.map(jnp.square, params))))

    def steps(params, state, factors):
        if lib is gradtx:
            result = gradtx.meta.unroll(loss, tx, params, factors, state=state)
            return result.params, result.state, result.losses

        def body(carry, factor):
            value, grads = jax.value_and_grad(loss)(carry[0], factor)
            return step_function(lib, tx)(*carry, grads), value

        carry, losses = jax.lax.scan(body, (params, state), factors)
        return *carry, losses

    jitted = _donating(steps)
    return Run(
        lambda *args: jitted(*args)[:2], params, tx.init(params), jnp.linspace(1, 2, SCAN_LENGTH)
    )


INTERFACES = {
    "no jit": _wrapped(lambda step: step),
    "jit": _wrapped(jax.jit),
    "jit, donating": _wrapped(_donating),
    f"scan of {SCAN_LENGTH} steps": _wrapped(_scanned),
    "pmap": _pmap,
    "sharded jit": _sharded,
    "Flax TrainState": _train_state,
    "Equinox": _equinox,
    f"unroll of {SCAN_LENGTH} steps": _unrolled,
} | ({"Flax NNX": _nnx} if nnx else {})


def run(tree, rounds, only=None):
    table = Table(
        f"optax's time ÷ gradtx's, by interface: {describe(tree)}",
        *("Recipe", *INTERFACES, "first jitted call"),
    )
    for recipe in only or RECIPES:
        ratios = {name: _ratios(recipe, name, tree, rounds) for name in INTERFACES}
        firsts = [first for name, (_, first) in ratios.items() if name != "no jit"]
        cells = [steady for steady, _ in ratios.values()] + [statistics.geometric_mean(firsts)]
        table.row(recipe, *(f"{cell:.2f}" for cell in cells))


def _ratios(recipe, interface, tree, rounds):
    """optax's time over gradtx's: for a step, and for the first call."""

    def begin(lib):
        trees = (random_tree(TREES[tree], seed) for seed in (0, 1))
        return INTERFACES[interface](lib, RECIPES[recipe].build(lib), *trees)

    runs, first = {}, {}
    for lib in (gradtx, optax):
        jax.clear_caches()
        runs[lib] = begin(lib)
        first[lib] = seconds(runs[lib])
    # Without jit, optax takes up to seconds a step.
    ms = race(runs, 1 if interface == "no jit" else rounds, steps=max(RECIPES[recipe].window, 2))
    ends = (run.params for run in runs.values())
    if RECIPES[recipe].agrees:
        check_agreement(begin(optax).params, *ends, f"{recipe}, {interface}")
    return ms[optax] / ms[gradtx], first[optax] / first[gradtx]
