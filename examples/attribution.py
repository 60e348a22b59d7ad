"""Scores each example's effect on a held-out loss, after fine-tuning DistilGPT2 on all of them.

One meta-gradient gives all scores. They are then tested against real retraining on random subsets.
"""

import argparse
import dataclasses
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy.stats import spearmanr
from tokenizers import Tokenizer
from tqdm import tqdm

import gradtx

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12


@dataclasses.dataclass(frozen=True)
class Config:
    steps: int = 10
    batch: int = 8
    length: int = 16  # tokens in an example
    subsets: int = 20
    dropped: int = 4  # examples that each subset leaves out
    frozen_layers: int = 0  # with any, the embeddings are frozen too


SIZES = {"full": Config(), "small": Config(3, 8, 8, 10, 2, 5)}


def download():
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    # `attn.bias` is the causal mask, and no parameter.
    params = {
        k.removeprefix("transformer."): x
        for k, x in weights.items()
        if not k.endswith(".attn.bias")
    }
    return params, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def example_losses(params, tokens):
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
    return gradtx.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(1)


class FineTuning:
    """On passages of Python's language reference (© the Python Software Foundation)."""

    def __init__(self, config):
        self.config, (weights, self.tokenizer) = config, download()
        ids = np.array(self.tokenizer.encode(" ".join(topics["types"].split())).ids)
        passages = ids[: len(ids) // config.length * config.length].reshape(-1, config.length)
        passages = np.random.default_rng(0).permutation(passages)
        self.held_out, self.examples = passages[:8], passages[8:][: config.steps * config.batch]

        early = ("wte.", "wpe.", *(f"h.{n}." for n in range(config.frozen_layers)))
        is_frozen = {k: config.frozen_layers > 0 and k.startswith(early) for k in weights}
        self.frozen = {k: jnp.asarray(x) for k, x in weights.items() if is_frozen[k]}
        self.first_params = {k: x for k, x in weights.items() if not is_frozen[k]}
        # Adam's step is nearly a sign where gradients are tiny. eps_root makes it smooth there.
        schedule = gradtx.linear_schedule(2e-4, 2e-5, config.steps)
        self.tx = gradtx.adam(schedule, eps_root=1e-6)
        self.jitted_step = jax.jit(self.step, donate_argnums=0)

    def start(self):
        params = jax.tree.map(jnp.array, self.first_params)
        return params, self.tx.init(params)

    def batch(self, t):
        rows = t * self.config.batch + np.arange(self.config.batch)
        return rows, self.examples[rows]

    def step(self, carry, weights, batch, frozen=None):
        """Under a plain `jit`, pass `frozen`, or its arrays are compiled into the program."""
        (params, state), (rows, tokens) = carry, batch

        def loss(params):
            return (weights[rows] * example_losses(params | (frozen or self.frozen), tokens)).mean()

        return gradtx.apply_gradients(self.tx, jax.grad(loss)(params), state, params)

    def held_out_loss(self, carry):
        return jax.jit(example_losses)(carry[0] | self.frozen, self.held_out).mean()

    def scores(self, **options):
        """The held-out loss, and its derivative with respect to each example's weight."""
        ones, steps = jnp.ones(len(self.examples)), self.config.steps
        run = gradtx.meta.record(self.step, self.start(), ones, self.batch, steps=steps, **options)
        return float(self.held_out_loss(run.carry)), np.array(run.grad(self.held_out_loss)[1])

    def retrained_loss(self, weights):
        carry = self.start()
        for t in range(self.config.steps):
            carry = self.jitted_step(carry, weights, self.batch(t), self.frozen)
        return float(self.held_out_loss(carry))

    def random_subsets(self):
        """Rows of weights, with a 0 for each example that is left out."""
        is_kept = np.arange(len(self.examples)) >= self.config.dropped
        rows = np.tile(np.float32(is_kept), (self.config.subsets, 1))
        return np.random.default_rng(1).permuted(rows, axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--directory", help="for checkpoints, from which the scoring can resume")
    args = parser.parse_args()

    task = FineTuning(SIZES[args.size])
    before = task.held_out_loss(task.start())
    loss, scores = task.scores(directory=args.directory)
    print(f"The held-out loss falls from {before:.3f} to {loss:.3f}.")
    for title, row in ("most helpful", scores.argmin()), ("most harmful", scores.argmax()):
        print(
            f"The {title} example, {scores[row]:+.4f}: {task.tokenizer.decode(task.examples[row])}"
        )

    subsets = task.random_subsets()
    predicted = loss + (subsets - 1) @ scores
    measured = [task.retrained_loss(weights) for weights in tqdm(subsets, "Retraining")]
    correlation = spearmanr(predicted, measured).statistic
    print(f"Spearman correlation over {len(subsets)} subsets: {correlation:.3f}")


if __name__ == "__main__":
    main()
