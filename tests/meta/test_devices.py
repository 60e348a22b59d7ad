"""Meta-gradients across four devices are those of one."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding

import gradtx
from gradtx.meta import unroll
from tests.meta.problems import data, loss, network, plain, score
from tests.support import assert_close, stack

pytestmark = pytest.mark.usefixtures("x64")

STEPS = 11


def final(train, rate, start, batches, loss=loss):
    return score(train(loss, gradtx.adam(rate, eps=1e-3), start, batches)[0])


def tasks():
    return stack([data(STEPS, seed) for seed in range(4)])


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("x",), (kind,))


@pytest.mark.exhaustive
def test_a_task_on_each_device():
    def expected(rate, start):
        return jax.vmap(functools.partial(final, plain, rate, start))(tasks()).sum()

    def sharded(rate, start):
        def task(rate, start, batches):
            return final(unroll, rate, start, [x[0] for x in batches])[None]

        specs = {"in_specs": (jax.P(), jax.P(), jax.P("x")), "out_specs": jax.P("x")}
        return jax.shard_map(task, mesh=mesh(), **specs)(rate, start, tasks()).sum()

    slopes = jax.grad(expected, (0, 1))(0.02, network())
    assert_close(jax.jit(jax.grad(sharded, (0, 1)))(0.02, network()), slopes, rtol=1e-9)
    each = jax.pmap(jax.grad(functools.partial(final, unroll), (0, 1)), in_axes=(None, None, 0))
    assert_close(jax.tree.map(lambda x: x.sum(0), each(0.02, network(), tasks())), slopes, 1e-9)


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.exhaustive
def test_one_run_with_its_batches_split(differentiate):
    def local(rate, batches):
        return final(unroll, rate, network(), batches, lambda *a: jax.lax.pmean(loss(*a), "x"))

    specs = {"in_specs": (jax.P(), jax.P(None, "x")), "out_specs": jax.P()}
    split = jax.jit(jax.shard_map(local, mesh=mesh(), **specs))
    expected = jax.grad(functools.partial(final, plain))(0.02, network(), data(STEPS))
    assert_close(differentiate(split)(0.02, data(STEPS)), expected, rtol=1e-9)


def test_a_named_vmap_axis_can_be_reduced_over():
    def total(train, rate):
        def centered(params, batch):
            return loss(
                params, (batch[0] - jax.lax.pmean(batch[0] * params["v"][0], "t"), batch[1])
            )

        task = functools.partial(final, train, rate, network(), loss=centered)
        return jax.vmap(task, axis_name="t")(tasks()).sum()

    results = [jax.jit(jax.grad(functools.partial(total, t)))(0.02) for t in (unroll, plain)]
    assert_close(*results, rtol=1e-9)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.exhaustive
def test_sharded_params_and_tasks(kind):
    def total(train, rate, start, targets):
        def inner(params, target):
            return jnp.sum(jnp.cos(params * target) + rate * params**2)

        def task(target):
            return train(inner, gradtx.adam(rate), start, target)[0].sum()

        return jax.vmap(task)(targets).sum()

    start = jnp.arange(8.0)
    targets = jnp.sin(jnp.arange(2 * STEPS * 8.0)).reshape(2, STEPS, 8)
    expected = jax.grad(functools.partial(total, plain), (0, 1, 2))(0.02, start, targets)
    grid = jax.make_mesh((2, 2), ("task", "model"), (kind, kind))
    with jax.set_mesh(grid):
        placed = jax.device_put((start, targets), (jax.P("model"), jax.P("task", None, "model")))
        slopes = jax.jit(jax.grad(functools.partial(total, unroll), (0, 1, 2)))(0.02, *placed)
    assert_close(slopes, expected, rtol=1e-9)
    assert slopes[1].sharding.is_equivalent_to(NamedSharding(grid, jax.P("model")), 1)
