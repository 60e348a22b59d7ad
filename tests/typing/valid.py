"""Code in optax's style, which a type checker must accept."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import gradtx as optax


class Total(NamedTuple):
    total: jax.Array


def summing() -> optax.GradientTransformation:
    def init(params: optax.Params) -> Total:
        return Total(jnp.zeros(()))

    def update(
        updates: optax.Updates, state: Total, params: optax.Params | None = None
    ) -> tuple[optax.Updates, Total]:
        return updates, Total(state.total + optax.global_norm(updates))

    return optax.GradientTransformation(init, update)


def make(rate: optax.ScalarOrSchedule, warm: bool) -> optax.GradientTransformationExtraArgs:
    decay: optax.Schedule = lambda count: 0.99**count  # noqa: E731
    schedule = optax.constant_schedule(1.0)
    if warm:
        schedule = optax.join_schedules([optax.linear_schedule(0, 1, 10), decay], [10])
    links = [optax.clip_by_global_norm(1.0)]
    links.append(optax.adamw(rate, mask=lambda params: params))
    links += [optax.identity(), summing(), optax.scale_by_schedule(schedule)]
    tx = optax.scale_by_adam(b1=0.9, mu_dtype=jnp.bfloat16, nesterov=True)
    tx = optax.chain(tx, *links, optax.contrib.muon(lambda count: 0.1))
    return optax.apply_if_finite(optax.MultiSteps(tx, every_k_schedule=2), 3)


class scale_by_root(optax.Rule):
    power: optax.Hyper = optax.hyper(0.5)

    def direction(self, g: jax.Array, leaf: optax.Leaf) -> jax.Array:
        return g * leaf.time**self.power


def step(params: optax.Params, x: jax.Array) -> optax.OptState:
    tx = optax.chain(scale_by_root(), optax.inject_hyperparams(make)(rate=1e-3, warm=True))
    init, _ = tx
    state = init(params)
    state[1].hyperparams["rate"] = 1e-4
    loss = optax.softmax_cross_entropy_with_integer_labels(x, jnp.argmax(x, -1)).mean()
    updates, state = tx.update(params, state, params, value=loss)
    optax.apply_updates(params, optax.tree_utils.tree_scale(0.5, updates))
    return optax.ScaleByAdamState(count=state.count, mu=params, nu=params)
