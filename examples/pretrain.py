"""Pretrains a transformer in Flax NNX, on all devices. docs/pretraining.md is the guide."""

import argparse
import dataclasses
import functools
import json
import os
import pydoc_data.topics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from jax.lax import with_sharding_constraint
from jax.sharding import auto_axes
from tqdm import tqdm

import gradtx


@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 64
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    hidden: int = 192
    vocabulary: int = 256
    context: int = 64
    batch: int = 16  # sequences in a step
    microbatch: int = 8  # those of them that the devices work on at once
    steps: int = 300
    learning_rate: float = 2e-2
    weight_decay: float = 0.1


SIZES = {
    "small": Config(),
    "1b": Config(2048, 20, 16, 4, 5632, 32768, 2048, 256, 32, 40_000, 2e-3),
}

# FSDP splits the model's width along "data". Heads and hidden units are split along "model".
SPECS = dict.fromkeys(("query", "key", "value", "gate", "up"), jax.P(None, "data", "model"))
SPECS |= dict.fromkeys(("out", "down"), jax.P(None, "model", "data"))
SPECS |= dict.fromkeys(("embed", "unembed"), jax.P("model", "data"))


def rotated(x):
    """Rotary position embeddings."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 10_000 ** -(jnp.arange(half) / half))[:, None]
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config, rngs):
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)
        norm = functools.partial(nnx.RMSNorm, dtype=jnp.bfloat16, rngs=rngs)
        width, self.head = config.width, config.width // config.heads
        self.query, self.out = linear(width, width), linear(width, width)
        self.key, self.value = (linear(width, config.kv_heads * self.head) for _ in range(2))
        self.gate, self.up = (linear(width, config.hidden) for _ in range(2))
        self.down = linear(config.hidden, width)
        self.attention_norm, self.mlp_norm = norm(width), norm(width)
        self.query_norm, self.key_norm = norm(self.head), norm(self.head)

    def __call__(self, x):
        normal = self.attention_norm(x)
        q, k, v = (
            layer(normal).reshape(*x.shape[:2], -1, self.head)
            for layer in (self.query, self.key, self.value)
        )
        q, k = rotated(self.query_norm(q)), rotated(self.key_norm(k))
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        normal = self.mlp_norm(x)
        x += self.down(nnx.silu(self.gate(normal)) * self.up(normal))
        return with_sharding_constraint(x, jax.P("data"))


class Transformer(nnx.Module):
    def __init__(self, config, key):
        first, last, *keys = jax.random.split(key, 2 + config.layers)
        self.embed, self.unembed = (
            nnx.Embed(config.vocabulary, config.width, dtype=jnp.bfloat16, rngs=nnx.Rngs(key))
            for key in (first, last)
        )
        self.layers = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(jnp.stack(keys))
        self.norm = nnx.RMSNorm(config.width, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))

    def __call__(self, tokens):
        x = with_sharding_constraint(self.embed(tokens), jax.P("data"))
        layer = nnx.remat(lambda x, block: block(x))
        x = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)
        return self.unembed.attend(self.norm(x)).astype(jnp.float32)


def model_functions(config):
    """`init(key) -> params`, and `gradient(params, tokens) -> (loss, grads)`.

    XLA shards the work inside them. Outside, the mesh's axes are Explicit, so the optimizer sees
    how each leaf is split.
    """

    def init(key):
        return nnx.to_pure_dict(nnx.state(Transformer(config, key)))

    def loss(params, tokens):
        logits = nnx.merge(graph, params)(tokens[:, :-1])
        return gradtx.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    graph = nnx.graphdef(nnx.eval_shape(lambda: Transformer(config, jax.random.key(0))))
    shapes = jax.eval_shape(lambda: init(jax.random.key(0)))
    specs = jax.tree.map_with_path(lambda path, _: SPECS.get(path[-2].key, jax.P()), shapes)
    mean = gradtx.microbatching.AccumulationType.MEAN
    accumulated = gradtx.microbatch(jax.value_and_grad(loss), 1, config.microbatch, mean)
    return auto_axes(init, out_sharding=specs), auto_axes(
        accumulated, out_sharding=(jax.P(), specs)
    )


def optimizer(config):
    warm_up = config.steps // 10
    schedule = gradtx.warmup_stable_decay_schedule(
        0.0, config.learning_rate, warm_up, 0, config.steps - warm_up
    )
    tx = gradtx.normuon(
        schedule, weight_decay=config.weight_decay, stacked="layers", ns_dtype=jnp.bfloat16
    )
    tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.cautious_weight_decay(tx))
    tx = gradtx.skip_spikes(tx, watch="both")
    return gradtx.with_metrics(tx, groups=gradtx.by_path({"layers": "layers"}, default="others"))


def train_step(gradient, tx):
    def step(params, state, tokens):
        loss, grads = gradient(params, tokens)
        params, state = gradtx.apply_gradients(tx, grads, state, params, value=loss)
        return params, state, {"loss": loss} | gradtx.metrics(state)

    return step


def read_tokens(path, config):
    """Token ids from a .npy file, or the bytes of any other."""
    tokens = np.load(path, mmap_mode="r") if path.suffix == ".npy" else np.memmap(path, mode="r")
    if tokens.ndim != 1 or len(tokens) <= config.context or tokens.max() >= config.vocabulary:
        raise SystemExit(
            f"{path} must be a row of over {config.context} tokens below {config.vocabulary}."
        )
    return tokens


def batch_at(step, tokens, config):
    """It depends on the step alone, so a resumed run sees the same data."""
    starts = np.random.default_rng(step).integers(0, len(tokens) - config.context, config.batch)
    rows = tokens[starts[:, None] + np.arange(config.context + 1)]
    return jax.device_put(rows.astype(np.int32), jax.P("data"))


def train(config, data, out, save_every):
    tokens, tx = read_tokens(data, config), optimizer(config)
    init, gradient = model_functions(config)
    params = jax.jit(init)(jax.random.key(0))
    state = jax.jit(tx.init)(params)
    step = jax.jit(train_step(gradient, tx), donate_argnums=(0, 1))

    settings = dataclasses.asdict(config) | {"tokens": len(tokens)}
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(out / "checkpoints", options=options, metadata=settings) as manager:
        if (saved := manager.metadata().custom_metadata) != settings:
            raise SystemExit(f"{out} holds a run with other settings: {saved}. Pass another --out.")
        if start := manager.latest_step() or 0:
            params, state = manager.restore(start, args=ocp.args.StandardRestore((params, state)))

        bar = tqdm(range(start, config.steps), initial=start, total=config.steps, unit="step")
        with open(out / "log.jsonl", "a+", buffering=1) as log:
            # The steps after the checkpoint will be run, and logged, again.
            log.seek(0)
            log.truncate(sum(map(len, log.readlines()[:start])))
            upcoming = batch_at(start, tokens, config)
            for n in bar:
                params, state, metrics = step(params, state, upcoming)
                upcoming = batch_at(n + 1, tokens, config)  # while the devices work
                metrics = {k: x.item() for k, x in jax.device_get(metrics).items()}
                print(json.dumps({"step": n + 1} | metrics), file=log)
                bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
                if (n + 1) % save_every == 0 or n + 1 == config.steps:
                    manager.save(n + 1, args=ocp.args.StandardSave((params, state)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--steps", type=int, help="in the place of the size's own")
    parser.add_argument(
        "--data",
        type=Path,
        default=pydoc_data.topics.__file__,
        help="token ids in a .npy file, or text. The default is Python's language reference.",
    )
    parser.add_argument("--out", type=Path, default="run", help="for the log and the checkpoints")
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--tensor", type=int, default=1, help="devices that share each layer")
    parser.add_argument("--cpu-devices", type=int, default=4, help="if there is no accelerator")
    args = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    # On a CPU, each exchange holds a thread while it waits, and with few cores XLA runs out.
    os.environ.setdefault("PJRT_NPROC", "64")
    config = dataclasses.replace(SIZES[args.size], steps=args.steps or SIZES[args.size].steps)
    shape = jax.device_count() // args.tensor, args.tensor
    if shape[0] * shape[1] != jax.device_count():
        parser.error(f"--tensor must divide the number of devices, {jax.device_count()}")
    with jax.set_mesh(jax.make_mesh(shape, ("data", "model"))):
        train(config, args.data, args.out.resolve(), args.save_every)


if __name__ == "__main__":
    main()
