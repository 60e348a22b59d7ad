"""Checkpoint plans are valid and shortest, and XLA's own count of memory follows them."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import pytest
from hypothesis import strategies as st

import gradtx
from benchmarks.meta import TRAINERS, outer_loss
from benchmarks.models import language_model, mlp
from gradtx.meta.plan import make_plan
from tests.meta.problems import temporary_bytes


@functools.cache
def fewest_steps(steps, free):
    """By brute force: the steps to run in order to visit each in reverse, with `free` slots."""
    if steps == 1 or free == 0:
        return 0 if steps == 1 else float("inf")
    splits = range(1, steps)
    return min(k + fewest_steps(steps - k, free - 1) + fewest_steps(k, free) for k in splits)


@hypothesis.given(st.integers(1, 90), st.integers(2, 12))
def test_a_plan_reaches_each_step_in_the_fewest_replays(steps, slots):
    plan, stack = make_plan(steps, slots), [None] * slots
    for step, slot in enumerate(plan.first_pass):
        stack[slot] = step
    for step in reversed(range(steps)):
        first, last, top = plan.reversals[step]
        for slot, start, stop in plan.moves[first:last]:
            assert stack[slot] == start
            stack[slot + 1] = stop
        assert stack[top] == step
    replayed = sum(stop - start for _, start, stop in plan.moves)
    assert steps - 1 + replayed == fewest_steps(steps, slots - 1)


def memory(model, steps, train=TRAINERS["gradtx"], differentiate=lambda f: jax.grad(f, (0, 1))):
    batches = jax.eval_shape(lambda: model.batches(steps))
    return temporary_bytes(differentiate(outer_loss(model, train)), model.params, 1e-3, batches)


SMALL = {
    "MLP": mlp((32, 128, 16), batch=4),
    "wide batches": mlp((8, 32, 4), batch=512),
    "transformer": language_model(16, 1, 16, (2, 48)),
}


@pytest.mark.parametrize("model", SMALL.values(), ids=list(SMALL))
@pytest.mark.exhaustive
def test_a_tenth_of_a_plain_scans_memory(model):
    assert 10 * memory(model, 100) < memory(model, 100, TRAINERS["optax, plain scan"])


@pytest.mark.exhaustive
def test_memory_grows_slower_than_the_root_and_not_at_all_in_forward_mode():
    model = SMALL["MLP"]
    short, middle, long = (memory(model, steps) for steps in (100, 1000, 10_000))
    assert middle < 10**0.5 * short
    assert long < 10**0.5 * middle

    def forward(loss):
        return jax.jacfwd(jax.jit(loss), 1)

    short, long = (memory(model, steps, differentiate=forward) for steps in (100, 10_000))
    assert long < 1.05 * short


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.exhaustive
def test_a_budget_is_kept_and_used(recompute):
    def loss(params, x):
        for w in params:
            x = (jax.checkpoint if recompute else jax.jit)(lambda x, w: jax.nn.gelu(x @ w))(x, w)
        return x.var()

    def final(params, batches, budget):
        return gradtx.meta.unroll(loss, gradtx.adam(0.1), params, batches, memory_budget=budget)[2][
            -1
        ]

    arguments = [jnp.eye(64)] * 3, jax.ShapeDtypeStruct((300, 128, 64), jnp.float32)
    for budget in (5e6, 20e6):
        used = temporary_bytes(jax.grad(functools.partial(final, budget=budget)), *arguments)
        assert 0.4 * budget < used < budget


@pytest.mark.exhaustive
def test_a_budget_counts_one_devices_share():
    def final(params):
        options = {"steps": 200, "memory_budget": 6e6}
        return gradtx.meta.unroll(lambda p, _: p.var(), gradtx.adam(0.1), params, **options)[2][-1]

    with pytest.raises(ValueError, match="cannot be met"):
        jax.eval_shape(final, jnp.ones(2**17))
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        assert (
            2e6 < temporary_bytes(jax.grad(final), jnp.ones(2**17, out_sharding=jax.P("x"))) < 6e6
        )


def test_frozen_leaves_are_in_no_checkpoint():
    def final(head, body):
        tx = gradtx.chain(gradtx.freeze("body"), gradtx.adam(0.1))
        params = {"body": body, "head": head}
        result = gradtx.meta.unroll(
            lambda p, _: (p["body"] @ p["head"]).var(), tx, params, steps=50
        )
        return result.losses[-1]

    body = jnp.eye(512)
    assert temporary_bytes(jax.grad(final), jnp.ones(512), body) < 2 * body.nbytes


def test_truncation_copies_no_early_data():
    def final(rate, batches):
        tx = gradtx.sgd(rate)
        return gradtx.meta.unroll(lambda p, x: jnp.cos(p * x).sum(), tx, 1.0, batches, truncate=3)[
            0
        ]

    batches = jax.ShapeDtypeStruct((500, 4096), jnp.float32)
    assert temporary_bytes(jax.grad(final), 0.1, batches) < batches.size / 4


def test_a_budget_counts_what_the_loss_closes_over():
    def final(body, batches):
        def loss(head, x):
            return (jnp.tanh(x @ body) @ head).var()

        options = {"memory_budget": 5e6}
        return gradtx.meta.unroll(loss, gradtx.adam(0.1), jnp.ones((512, 16)), batches, **options)[
            2
        ][-1]

    batches = jax.ShapeDtypeStruct((200, 8, 256), jnp.float32)
    assert temporary_bytes(jax.grad(final), jnp.ones((256, 512)), batches) < 5e6
