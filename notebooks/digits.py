"""The data and the network that the notebooks share.

The data are 1,797 handwritten digits of 8×8 pixels (Alpaydin and Kaynak, 1998), from scikit-learn.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

_images, _labels = load_digits(return_X_y=True)
IMAGES, LABELS = jnp.asarray(_images / 16), jnp.asarray(_labels)
TRAIN, VALIDATION, TEST = np.split(np.random.default_rng(0).permutation(len(_labels)), [1200, 1400])


def new_network(key, widths=(64, 32, 10)):
    keys = jax.random.split(key, len(widths) - 1)
    return [
        {"kernel": jax.random.normal(k, shape) / shape[0] ** 0.5, "bias": jnp.zeros(shape[1])}
        for k, shape in zip(keys, itertools.pairwise(widths), strict=True)
    ]


def forward(params, x, activation=jax.nn.relu):
    for layer in params[:-1]:
        x = activation(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def errors(params, rows, labels=LABELS, **options):
    """The cross-entropy of each of these rows."""
    log_odds = jax.nn.log_softmax(forward(params, IMAGES[rows], **options))
    return -jnp.take_along_axis(log_odds, labels[rows, None], axis=1)[:, 0]


def loss(params, rows, **options):
    return errors(params, rows, **options).mean()


def accuracy(params, rows):
    return jnp.mean(forward(params, IMAGES[rows]).argmax(axis=1) == LABELS[rows])


def batches(key, steps, size=32):
    """Random training rows, with the steps on axis 0."""
    return jax.random.choice(key, TRAIN, (steps, size))
