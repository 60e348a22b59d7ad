"""A small network with a dead unit, and training as a plain loop to compare with."""

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from tests.support import AS_SHIPPED


def network(dtype=float):
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(2, 3)), "b": np.array([0.5, 0.3, -50]), "v": rng.normal(size=3)}
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), params)


def data(steps, seed=1):
    x = np.random.default_rng(seed).normal(size=(steps, 4, 2))
    return x, np.sin(x.sum(-1))


def loss(params, batch):
    x, y = batch
    return jnp.mean((jnp.tanh(jax.nn.relu(x @ params["w"] + params["b"])) @ params["v"] - y) ** 2)


def score(params):
    return loss(params, jax.tree.map(lambda x: x[0], data(1, seed=2)))


def plain(loss_fn, tx, params, batches, state=None, steps=None, gradient=lambda g: g):
    """The params, the state and the losses."""

    def step(carry, batch):
        params, state = carry
        value, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = tx.update(gradient(grads), state, params)
        return (gradtx.apply_updates(params, updates), state), value

    start = params, tx.init(params) if state is None else state
    (params, state), losses = jax.lax.scan(step, start, batches, steps)
    return params, state, losses


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile(AS_SHIPPED).memory_analysis().temp_size_in_bytes
