"""Whole steps of fine-tuning DistilGPT2's published weights, which it downloads."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.recipes import step_function
from benchmarks.timing import Run, Table, race
from examples import attribution

TOKENS, STEPS = (2, 32), 20


def _loss(params, tokens):
    return attribution.example_losses(params, tokens).mean()


def _start(lib, weights):
    rate = lib.warmup_cosine_decay_schedule(0.0, 1e-4, 3, STEPS)
    adamw = lib.adamw(rate, weight_decay=0.1, mask={k: x.ndim > 1 for k, x in weights.items()})
    tx, params = lib.chain(lib.clip_by_global_norm(1.0), adamw), jax.tree.map(jnp.array, weights)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, tokens):
        return step_function(lib, tx)(params, state, jax.grad(_loss)(params, tokens))

    return Run(step, params, tx.init(params), None)


def run(rounds):
    weights, tokenizer = attribution.download()
    ids = np.array(tokenizer.encode(" ".join(topics["types"].split())).ids)
    batches = ids[: (STEPS + 8) * np.prod(TOKENS)].reshape(-1, *TOKENS)
    batches, held_out = batches[:STEPS], batches[STEPS:].reshape(-1, TOKENS[1])
    runs, loss = {lib.__name__: _start(lib, weights) for lib in (gradtx, optax)}, jax.jit(_loss)
    for each in runs.values():
        for batch in batches:
            each.batch = batch
            each()
    losses = {name: loss(each.params, held_out) for name, each in runs.items()}
    table = Table(
        f"{STEPS} steps on DistilGPT2, from a held-out loss of {loss(weights, held_out):.4f}",
        *("Library", "held-out loss", "ms a step"),
    )
    for name, ms in race(runs, rounds, 2).items():
        table.row(name, f"{losses[name]:.4f}", f"{ms:.0f}")
