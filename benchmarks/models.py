"""Small models with data, for timing whole training runs."""

import functools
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
    x = functools.reduce(_block, params["blocks"], params["embedding"][tokens])
    return _next_token_loss(x, params["embedding"], tokens)


def scanned_loss(params, tokens):
    """The same, with the layers stacked."""
    x, _ = jax.lax.scan(
        lambda *args: (_block(*args), None), params["embedding"][tokens], params["blocks"]
    )
    return _next_token_loss(x, params["embedding"], tokens)


def _block(x, block):
    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def norm(layer, x):
        return jax.nn.standardize(x) * (1 + layer["scale"]) + layer["bias"]

    qkv = dense(block["qkv"], norm(block["norm1"], x)).reshape(*x.shape[:2], 3 * HEADS, -1)
    mixed = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
    x += dense(block["out"], mixed.reshape(x.shape))
    return x + dense(block["down"], jax.nn.gelu(dense(block["up"], norm(block["norm2"], x))))


def _next_token_loss(x, embedding, tokens):
    log_odds = jax.nn.log_softmax(x[:, :-1] @ embedding.T)
    return -jnp.take_along_axis(log_odds, tokens[:, 1:, None], axis=-1).mean()


def resnet_loss(params, images):
    """The loss of `trees.resnet50`, if every image is of the first class."""
    layers = iter(params["convs"])

    def conv(x, stride=1):
        layer, axes = next(layers), ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(
            x, layer["kernel"], [stride] * 2, "SAME", dimension_numbers=axes
        )
        return jax.nn.standardize(x, (0, 1, 2)) * layer["scale"] + layer["bias"]

    x = jax.nn.relu(conv(images, 2))
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    for blocks, stride in (3, 1), (4, 2), (6, 2), (3, 2):
        shortcut = conv(x, stride)
        for n in range(blocks):
            narrow = jax.nn.relu(conv(jax.nn.relu(conv(x)), 1 if n else stride))
            x = shortcut = jax.nn.relu(conv(narrow) + shortcut)
    logits = x.mean((1, 2)) @ params["head"]["kernel"] + params["head"]["bias"]
    return -jax.nn.log_softmax(logits)[:, 0].mean()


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
