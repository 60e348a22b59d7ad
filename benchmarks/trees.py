"""The shapes of the parameter trees that are timed."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np


def transformer(width=512, layers=6, vocabulary=12_000):
    def dense(inputs, outputs):
        return {"kernel": (inputs, outputs), "bias": (outputs,)}

    norm = {"scale": (width,), "bias": (width,)}
    block = {
        "qkv": dense(width, 3 * width),
        "out": dense(width, width),
        "up": dense(width, 4 * width),
        "down": dense(4 * width, width),
        "norm1": norm,
        "norm2": norm,
    }
    return {"embedding": (vocabulary, width), "blocks": [block] * layers}


def resnet50():
    def conv(size, inputs, outputs):
        return {"kernel": (size, size, inputs, outputs), "scale": (outputs,), "bias": (outputs,)}

    convs, inputs = [conv(7, 3, 64)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convs.append(conv(1, inputs, 4 * width))
        for _ in range(blocks):
            convs += [conv(1, inputs, width), conv(3, width, width), conv(1, width, 4 * width)]
            inputs = 4 * width
    return {"convs": convs, "head": {"kernel": (inputs, 1000), "bias": (1000,)}}


def gpt2():
    norm = {"scale": (768,), "bias": (768,)}
    return transformer(768, 12, 50_257) | {"positions": (1024, 768), "norm": norm}


def decoder(width=1024, layers=8, vocabulary=8192):
    """With no biases, as today's language models have."""
    block = _matrices(width) | {"norm1": (width,), "norm2": (width,)}
    return {"embedding": (vocabulary, width), "blocks": [block] * layers, "norm": (width,)}


def _matrices(width=1024):
    block = transformer(width)["blocks"][0]
    return {name: {"kernel": layer["kernel"]} for name, layer in block.items() if "kernel" in layer}


def stacked(block, layers):
    """The layers of a scanned model."""
    return jax.tree.map(lambda shape: (layers, *shape), block, is_leaf=_is_shape)


def _is_shape(node):
    return isinstance(node, tuple)


TREES = {
    "transformer": transformer(),
    "matrices": {"blocks": [_matrices(512)] * 6},
    "decoder": decoder(),
    "decoder-matrices": [_matrices()] * 8,
    "six-layers": [_matrices()] * 6,
    "scanned-matrices": stacked(_matrices(), 8),
    "scanned": {"embedding": (8192, 1024), "blocks": stacked(transformer(1024)["blocks"][0], 8)},
    "resnet50": resnet50(),
    "small-leaves": transformer(width=16, layers=40, vocabulary=256),
    "tiny": [{"kernel": (14, 14), "bias": (14,)}] * 5,
    "many-leaves": transformer(width=24, layers=417, vocabulary=256),
    "gpt2": gpt2(),
    "large": transformer(1280, 10, 42_000),
}


@functools.cache
def _normal_numbers():
    return 0.02 * np.random.default_rng(0).standard_normal(2**24, np.float32)


def random_tree(shapes, seed, dtype=jnp.float32):
    """Fresh buffers at each call, so that a contestant may donate them."""
    rng, pool = np.random.default_rng(seed), _normal_numbers()

    def draw(shape):
        values = np.resize(pool[rng.integers(len(pool) // 2) :][: math.prod(shape)], shape)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            values = values + 1j * np.flip(values)
        return jnp.array(values, dtype)

    return jax.tree.map(draw, shapes, is_leaf=_is_shape)


def describe(name):
    shapes = jax.tree.leaves(TREES[name], is_leaf=_is_shape)
    return f"{name}, {sum(map(np.prod, shapes)) / 1e6:.3g}M parameters in {len(shapes)} leaves"
