"""A weighted training run with a loader. As a script, it records and answers one query."""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from tests.meta.problems import data, network, score

STEPS, TX = 23, gradtx.adam(0.02, eps=1e-3)
X, Y = (part.reshape(-1, *part.shape[2:]) for part in data(3))
HYPER = {"weights": np.linspace(0.5, 1.5, len(X)), "noise": 0.1}


def start():
    return {"params": network(), "state": TX.init(network()), "key": jax.random.key(0)}


def batch_fn(t):
    """Every fifth batch is short."""
    rows = np.random.default_rng(t).permutation(len(X))[: 4 if t % 5 < 4 else 2]
    return {"rows": rows, "x": X[rows], "y": Y[rows]}


def step_fn(carry, hyper, batch):
    key, now = jax.random.split(carry["key"])
    x = batch["x"] + hyper["noise"] * jax.random.normal(now, batch["x"].shape)

    def loss(p):
        errors = jnp.tanh(x @ p["w"] + p["b"]) @ p["v"] - batch["y"]
        return hyper["weights"][batch["rows"]] @ errors**2

    grads = jax.grad(loss)(carry["params"])
    params, state = gradtx.apply_gradients(TX, grads, carry["state"], carry["params"])
    return {"params": params, "state": state, "key": key}


def query(carry):
    return score(carry["params"])


if __name__ == "__main__":
    directory, fatal_step, fatal_visit = sys.argv[1], *map(int, sys.argv[2:])
    visits = []

    def dying(t):
        visits.append(t)
        if t == fatal_step and visits.count(t) == fatal_visit:
            os.kill(os.getpid(), signal.SIGKILL)
        return batch_fn(t)

    run = gradtx.meta.record(step_fn, start(), HYPER, dying, steps=STEPS, directory=directory)
    leaves = jax.tree.leaves((run.carry["params"], run.carry["state"], run.grad(query)))
    print(len(visits), b"".join(np.asarray(x).tobytes() for x in leaves).hex())
