"""Counts for the step of examples/pretrain.py at 1B parameters, as XLA compiles it for eight H100s.

JAX_PLATFORMS=cpu python -m benchmarks.gpu.pretraining
"""

import math

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks.gpu import h100, hlo
from benchmarks.recipes import step_function
from benchmarks.timing import Table
from examples import pretrain

CONFIG = pretrain.SIZES["1b"]


def _optax_muon(params):
    def axes(path, _):
        return optax.contrib.MuonDimensionNumbers(1, 2) if path[-1].key == "kernel" else None

    numbers = jax.tree.map_with_path(axes, params)
    return optax.contrib.muon(1e-3, weight_decay=0.1, muon_weight_dimension_numbers=numbers)


def _counts(function, *arguments):
    traced = jax.jit(function, donate_argnums=(0, 1)).trace(*arguments)
    program = traced.lower(lowering_platforms=("cuda",)).compile()
    return hlo.count(program.as_text()), program.memory_analysis()


def _gigabytes(tree):
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves) / 1e9


def _placed(traced, mesh):
    """The abstract results of a traced function, on the mesh."""
    leaves = [
        h100.placed(x.shape, x.dtype, mesh, lambda _, x=x: x.sharding.spec)
        for x in traced.jaxpr.out_avals
    ]
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), leaves)


def _row(lib, tx, gradient, params, tokens):
    def update(params, state, value, grads):
        if lib is gradtx:
            params, state = gradtx.apply_gradients(tx, grads, state, params, value=value)
            return params, state, gradtx.metrics(state)
        # XLA is left to shard optax's work.
        specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (params, state))
        step = jax.sharding.auto_axes(step_function(optax, tx), out_sharding=specs)
        return step(params, state, grads)

    def step(params, state, tokens):
        return update(params, state, *gradient(params, tokens))

    state = _placed(jax.jit(tx.init).trace(params), tokens.sharding.mesh)
    value = h100.placed((), jnp.float32, tokens.sharding.mesh)
    whole, memory = _counts(step, params, state, tokens)
    alone, _ = _counts(update, params, state, value, params)
    return [
        f"{_gigabytes(state):.2f}",
        f"{(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9:.1f}",
        *(
            f"{alone.get(k, 0) / unit:.2f} ({alone.get(k, 0) / whole[k]:.1%})"
            for k, unit in (("flops", 1e12), ("exchange", 1e9))
        ),
        f"{alone['collectives']:.0f}",
    ]


def run():
    mesh = h100.mesh(jax.sharding.AxisType.Explicit, data=4, model=2)
    with jax.set_mesh(mesh):
        init, gradient = pretrain.model_functions(CONFIG)
        params = _placed(jax.jit(lambda: init(jax.random.key(0))).trace(), mesh)
        shape = CONFIG.batch, CONFIG.context + 1
        tokens = h100.placed(shape, jnp.int32, mesh, lambda _: jax.P("data"))
        clip, size = optax.clip_by_global_norm(1.0), gradtx.tree.size(params)
        table = Table(
            f"pretraining: {size / 1e9:.2f}B parameters, on one of eight devices",
            *("Optimizer", "state GB", "memory GB", "its TFLOP", "its exchange GB", "collectives"),
        )
        for name, lib, tx in (
            ("The script's", gradtx, pretrain.optimizer(CONFIG)),
            ("optax: clip + Muon", optax, optax.chain(clip, _optax_muon(params))),
            ("optax: clip + AdamW", optax, optax.chain(clip, optax.adamw(1e-3))),
        ):
            table.row(name, *_row(lib, tx, gradient, params, tokens))


if __name__ == "__main__":
    run()
