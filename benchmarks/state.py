"""Sparse steps, and states that are quantized, rounded or split between devices."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks import torch_peer
from benchmarks.models import language_loss
from benchmarks.recipes import RATE, adamw, step_function
from benchmarks.step import donating
from benchmarks.timing import Table, race
from benchmarks.trees import TREES, describe, random_tree, transformer

TABLE, TOUCHED = (1_000_000, 64), 256
STEPS, SEEDS = 600, 3
# A wrapper for the optimizer, and the params' type.
FORMS = {
    "float32": (lambda tx: tx, np.float32),
    "16-bit state": (lambda tx: gradtx.quantize_state(tx, 16), np.float32),
    "8-bit state": (gradtx.quantize_state, np.float32),
    "bfloat16, master weights": (lambda tx: tx, jnp.bfloat16),
    "bfloat16, stochastic rounding": (gradtx.stochastic_rounding, jnp.bfloat16),
}


def _size(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def run_sparse(rounds):
    table = Table(
        f"Adam on {TOUCHED} rows of a table with {TABLE[1]} columns",
        *("Rows in the table", "sparse ms", "dense ms", "dense ÷ sparse", "torch SparseAdam ms"),
    )
    tx = gradtx.adam(RATE)
    for shape in ((TABLE[0] // 10, TABLE[1]), TABLE):
        rows = np.random.default_rng(0).integers(shape[0], size=TOUCHED)
        sparse = gradtx.SparseRows(jnp.array(rows), random_tree((TOUCHED, shape[1]), 1), shape)
        runs = {}
        for name, grads in {"sparse": sparse, "dense": sparse.todense()}.items():
            params = random_tree(shape, 0)
            runs[name] = donating(step_function(gradtx, tx), params, tx.init(params), grads)
        if torch_peer.INSTALLED:
            runs["torch"] = _torch_sparse_adam(sparse)
        ms = race(runs, rounds)
        ratio, torch = ms["dense"] / ms["sparse"], f"{ms['torch']:.2f}" if "torch" in ms else ""
        table.row(
            f"{shape[0]:,}", f"{ms['sparse']:.2f}", f"{ms['dense']:.1f}", f"{ratio:.0f}", torch
        )


def _torch_sparse_adam(sparse):
    import torch

    table = torch.zeros(sparse.shape, requires_grad=True)
    rows, values = np.array(sparse.rows)[None], np.array(sparse.values)
    table.grad = torch.sparse_coo_tensor(rows, values, sparse.shape, check_invariants=False)
    return torch.optim.SparseAdam([table], RATE).step


def run_storage(tree, rounds):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    everywhere, tx = jax.NamedSharding(mesh, jax.P()), adamw(gradtx)
    cases = {name: (wrap(tx), dtype, None) for name, (wrap, dtype) in FORMS.items()}
    if mesh.size > 1:
        cases[f"on each of {mesh.size} devices"] = tx, np.float32, everywhere
        cases[f"split between {mesh.size} devices"] = (
            gradtx.shard_state(tx, "x"),
            np.float32,
            everywhere,
        )
    runs = {}
    for name, (tx, dtype, place) in cases.items():
        params, grads = (jax.device_put(random_tree(TREES[tree], n, dtype), place) for n in (0, 1))
        runs[name] = donating(step_function(gradtx, tx), params, tx.init(params), grads)
    ms, whole = race(runs, rounds, 2), _size(runs["float32"].state)
    table = Table(f"AdamW's state: {describe(tree)}", "State", "ms", "on a device", "temporaries")
    for name, each in runs.items():
        held = _size(jax.tree.map(lambda x: x.addressable_shards[0].data, each.state))
        temporaries = each.step.memory_analysis().temp_size_in_bytes
        table.row(name, f"{ms[name]:.1f}", f"{held / whole:.1%}", f"{temporaries / whole:.1%}")


def held_out_loss(wrap, dtype, seed):
    """That of a character model of the reference that ships with Python, after `wrap(adam)`."""
    text = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8)
    split = len(text) * 9 // 10

    def windows(seed, first, last, count):
        starts = np.random.default_rng(seed).integers(first, last - 32, size=(*count, 1))
        return text[starts + np.arange(32)].astype(np.int32)

    tx = gradtx.chain(wrap(gradtx.adam(gradtx.warmup_cosine_decay_schedule(0, 5e-3, 30, STEPS))))
    start = random_tree(transformer(width=64, layers=2, vocabulary=128), seed, dtype)
    batches, held_out = windows(seed, 0, split, (STEPS, 16)), windows(0, split, len(text), (256,))
    return float(_final_loss(tx, start, batches, held_out))


@jax.jit(compiler_options={"xla_backend_optimization_level": 3})  # which the tests turn down
def _final_loss(tx, params, batches, held_out):
    def loss(params, tokens):
        # The model computes in float32, so that only the storage differs.
        return language_loss(gradtx.tree.cast(params, np.float32), tokens)

    return loss(gradtx.meta.unroll(loss, tx, params, batches).params, held_out)


def run_quantized_training(rounds):
    table = Table(
        f"Held-out loss after {STEPS} steps", "Storage", *(f"seed {n}" for n in range(SEEDS))
    )
    for name, (wrap, dtype) in FORMS.items():
        table.row(name, *(f"{held_out_loss(wrap, dtype, seed):.3f}" for seed in range(SEEDS)))
