"""Small models with data, for timing whole training runs."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.trees import random_tree, transformer

HEADS = 4


class Model(NamedTuple):
    loss: Callable
    params: Any
    batches: Callable
    """Random data for a given number of steps."""


def language_loss(params, tokens):
    """The next-token loss of a transformer with the shapes of `trees.transformer`."""

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def norm(layer, x):
        return jax.nn.standardize(x) * (1 + layer["scale"]) + layer["bias"]

    x = params["embedding"][tokens]
    for block in params["blocks"]:
        qkv = dense(block["qkv"], norm(block["norm1"], x)).reshape(*tokens.shape, 3 * HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x += dense(block["out"], mixed.reshape(x.shape))
        x += dense(block["down"], jax.nn.gelu(dense(block["up"], norm(block["norm2"], x))))
    log_odds = jax.nn.log_softmax(x[:, :-1] @ params["embedding"].T)
    return -jnp.take_along_axis(log_odds, tokens[:, 1:, None], axis=-1).mean()


def language_model(width=64, layers=2, vocabulary=128, tokens=(4, 128)):
    def batches(steps):
        return jax.random.randint(jax.random.key(0), (steps, *tokens), 0, vocabulary)

    return Model(language_loss, random_tree(transformer(width, layers, vocabulary), 0), batches)


def _regression_loss(params, batch):
    x, y = batch
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return jnp.mean((x @ params[-1]["kernel"] + params[-1]["bias"] - y) ** 2)


def mlp(widths=(256, 512, 512, 16), batch=32):
    def batches(steps):
        x = np.random.default_rng(0).standard_normal((steps, batch, widths[0]), np.float32)
        return jnp.asarray(x), jnp.sin(x[..., : widths[-1]])

    shapes = [{"kernel": pair, "bias": pair[1:]} for pair in itertools.pairwise(widths)]
    return Model(_regression_loss, random_tree(shapes, 0), batches)
