"""Whole steps of fine-tuning DistilGPT2's published weights, which it downloads."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.recipes import step_function
from benchmarks.timing import Run, Table, race

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12
TOKENS, STEPS = (2, 32), 20


def _download():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    # `attn.bias` is the causal mask, and no parameter.
    params = {
        k.removeprefix("transformer."): x
        for k, x in weights.items()
        if not k.endswith(".attn.bias")
    }
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return params, np.array(tokenizer.encode(" ".join(topics["types"].split())).ids)


def _loss(params, tokens):
    def dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name, x):
        return jax.nn.standardize(x) * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{n}" for n in range(LAYERS)):
        qkv = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        heads = jnp.split(qkv.reshape(*tokens.shape, 3 * HEADS, -1), 3, axis=2)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        x += dense(f"{block}.attn.c_proj", mixed)
        hidden = jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
        x += dense(f"{block}.mlp.c_proj", hidden)
    logits = norm("ln_f", x[:, :-1]) @ params["wte.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def _start(lib, weights):
    rate = lib.warmup_cosine_decay_schedule(0.0, 1e-4, 3, STEPS)
    adamw = lib.adamw(rate, weight_decay=0.1, mask={k: x.ndim > 1 for k, x in weights.items()})
    tx, params = lib.chain(lib.clip_by_global_norm(1.0), adamw), jax.tree.map(jnp.array, weights)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, tokens):
        return step_function(lib, tx)(params, state, jax.grad(_loss)(params, tokens))

    return Run(step, params, tx.init(params), None)


def run(rounds):
    weights, ids = _download()
    batches = ids[: (STEPS + 8) * np.prod(TOKENS)].reshape(-1, *TOKENS)
    batches, held_out = batches[:STEPS], batches[STEPS:].reshape(-1, TOKENS[1])
    runs, loss = {lib.__name__: _start(lib, weights) for lib in (gradtx, optax)}, jax.jit(_loss)
    for each in runs.values():
        for batch in batches:
            each.batch = batch
            each()
    losses = {name: loss(each.params, held_out) for name, each in runs.items()}
    table = Table(
        f"{STEPS} steps on {MODEL}, from a held-out loss of {loss(weights, held_out):.4f}",
        *("Library", "held-out loss", "ms a step"),
    )
    for name, ms in race(runs, rounds, 2).items():
        table.row(name, f"{losses[name]:.4f}", f"{ms:.0f}")
