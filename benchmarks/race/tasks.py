"""A decoder on real text, and a convolutional net on real images."""

import functools
import gzip
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gradtx

LAYERS, HEAD, CONTEXT = 4, 32, 128


class Task(NamedTuple):
    init: Callable
    """The params, from a key."""
    batch: Callable
    """A batch, from the training data and a key."""
    loss: Callable
    steps: int
    """The length of AdamW's run, whose final loss is the target."""
    train: Any
    held_out: Any


def _read(path, header=0):
    with gzip.open(path) as file:
        return file.read()[header:]


def _kernel(key, *shape):
    return {"kernel": jax.random.normal(key, shape) / np.prod(shape[:-1]) ** 0.5}


def _normalized(x):
    scale = jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + 1e-6)
    return x * scale.astype(x.dtype)


def decoder(data, width, dtype):
    """Bytes of GCIDE, which extends Webster's dictionary of 1913. 20 tokens for each parameter."""
    text = np.frombuffer(b" ".join(_read(data / "dictd/gcide.dict.dz").split()), np.uint8)
    pages = text[: len(text) // 4096 * 4096].reshape(-1, 4096)
    pages = np.random.default_rng(0).permutation(pages)
    # A batch grows with the model, so the number of steps does not change.
    sequences = max(1, width**2 // 128)

    def init(key):
        keys = iter(jax.random.split(key, 1 + 6 * LAYERS))
        sides = dict.fromkeys(("query", "key", "value", "out"), (width, width))
        sides |= {"up": (width, 4 * width), "down": (4 * width, width)}
        return {
            "embedding": _kernel(next(keys), width, 256)["kernel"].T,
            "blocks": [
                {name: _kernel(next(keys), *x) for name, x in sides.items()}
                | {"gains": [jnp.full(width, 0.1)] * 2, "sharpness": jnp.ones(())}
                for _ in range(LAYERS)
            ],
            "output_embedding": jnp.zeros((256, width)),
        }

    def batch(train, key):
        starts = jax.random.randint(key, (sequences, 1), 0, len(train) - CONTEXT)
        return train[starts + jnp.arange(CONTEXT + 1)]

    held_out = pages[:256, : 8 * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    loss = functools.partial(_next_byte_loss, dtype=dtype)
    return Task(init, batch, loss, 1000, pages[256:].ravel(), held_out)


def _rotated(x):
    """Rotary position embeddings."""
    angles = np.outer(np.arange(CONTEXT), 1000 ** -np.linspace(0, 1, HEAD // 2))[:, None]
    cos, sin = (jnp.asarray(f(angles), x.dtype) for f in (np.cos, np.sin))
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def _next_byte_loss(params, tokens, dtype):
    """Normalized queries and keys and small residual gains let AdamW take high rates."""
    params, tokens = gradtx.tree.cast(params, dtype), tokens.astype(jnp.int32)
    x = jax.nn.one_hot(tokens[:, :-1], 256, dtype=dtype) @ params["embedding"]
    x = _normalized(x)
    for block in params["blocks"]:
        normal = _normalized(x)
        q, k, v = (
            (normal @ block[name]["kernel"]).reshape(*x.shape[:2], -1, HEAD)
            for name in ("query", "key", "value")
        )
        q, k = block["sharpness"] * _rotated(_normalized(q)), _rotated(_normalized(k))
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x += block["gains"][0] * (attended @ block["out"]["kernel"])
        hidden = jnp.square(jax.nn.relu(_normalized(x) @ block["up"]["kernel"]))
        x += block["gains"][1] * (hidden @ block["down"]["kernel"])
    logits = (_normalized(x) @ params["output_embedding"].T).astype(jnp.float32)
    return gradtx.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def convnet(data, width, dtype):
    """Fashion-MNIST (Xiao et al., 2017). A batch grows with the model."""

    def part(name):
        folder = data / "datasets/fashion-mnist"
        images = np.frombuffer(_read(folder / f"{name}-images-idx3-ubyte.gz", 16), np.uint8)
        labels = np.frombuffer(_read(folder / f"{name}-labels-idx1-ubyte.gz", 8), np.uint8)
        return images.reshape(-1, 28, 28, 1), labels.astype(np.int32)

    def init(key):
        *keys, last = jax.random.split(key, 5)
        widths = 1, width // 4, width // 2, width // 2, width
        convs = [
            _kernel(key, 3, 3, inputs, outputs) | {"bias": jnp.zeros(outputs)}
            for key, inputs, outputs in zip(keys, widths, widths[1:], strict=False)
        ]
        classes = _kernel(last, 16 * width, 10)["kernel"].T
        return {"convs": convs, "class_embedding": classes}

    def batch(train, key):
        """Half of the images are mirrored."""
        rows = jax.random.randint(key, (2, width), 0, len(train[0]))
        images, labels = (x[rows] for x in train)
        return jnp.concatenate([images[0], images[1, :, :, ::-1]]), labels.ravel()

    loss = functools.partial(_class_loss, dtype=dtype)
    return Task(init, batch, loss, 600, part("train"), part("t10k"))


def _convolved(x, kernel, stride):
    """As one product, since XLA's own convolution is very slow inside a loop on a CPU."""
    side, padded = x.shape[1], jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    corners = itertools.product(range(3), repeat=2)
    windows = [padded[:, i : i + side : stride, j : j + side : stride] for i, j in corners]
    return jnp.concatenate(windows, -1) @ kernel.reshape(-1, kernel.shape[-1])


def _class_loss(params, batch, dtype):
    params, (images, labels) = gradtx.tree.cast(params, dtype), batch
    x = images.astype(dtype) / 90 - 0.8
    for layer, stride in zip(params["convs"], (2, 1, 2, 2), strict=True):
        x = _convolved(x, layer["kernel"], stride)
        x = jax.nn.relu(_normalized(x + layer["bias"]))
    logits = (x.reshape(len(x), -1) @ params["class_embedding"].T).astype(jnp.float32)
    return gradtx.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


TASKS = {"decoder": decoder, "convnet": convnet}
