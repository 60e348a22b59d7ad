"""Reductions inside `shard_map` and `pmap`. The contract suite runs every transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.devices.meshes import GRADIENTS, PARAMS, SPECS, collectives, mesh_of
from tests.support import assert_close

CLIP = gradtx.clip_by_global_norm(1.0)


def first_update(tx, grads, params=None):
    params = grads if params is None else params
    return tx.update(grads, tx.init(params), params)[0]


def mapped(tx, specs=SPECS, mesh=None, **options):
    options |= {"in_specs": (specs,), "out_specs": specs, "mesh": mesh or mesh_of()}
    return jax.jit(jax.shard_map(functools.partial(first_update, tx), **options))


@pytest.mark.parametrize("name", ["clip", "lamb", "adafactor"])
def test_mixed_leaves_give_optaxs_one_device_result(name):
    def build(lib):
        return lib.clip_by_global_norm(1.0) if name == "clip" else getattr(lib, name)(0.1)

    expected = first_update(build(optax), PARAMS)
    assert_close(mapped(gradtx.across_shards(build(gradtx), "x"))(PARAMS), expected, atol=1e-7)
    with pytest.raises(ValueError, match=r"params\['v'\].*across_shards\(tx, \('x',\)\)"):
        mapped(build(gradtx))(PARAMS)


def test_a_global_norm_is_one_all_reduce():
    assert collectives(mapped(gradtx.across_shards(CLIP, "x")), PARAMS) == ["all-reduce"]


def test_without_types_the_replicated_leaves_are_named():
    tx = gradtx.across_shards(CLIP, "x", replicated="b")
    assert_close(mapped(tx, check_vma=False)(PARAMS), first_update(CLIP, PARAMS))


def test_replicas_keep_their_own_norms_and_skips():
    grads = jnp.array([[3.0, 4.0], [0.3, 0.4], [jnp.nan, 1.0], [0.0, 9.0]])
    tx = gradtx.across_shards(gradtx.apply_if_finite(CLIP, 3), ())
    expected = np.array([[0.6, 0.8], [0.3, 0.4], [0, 0], [0, 1]])
    assert_close(mapped(tx, jax.P("x"))(grads), expected)


def test_an_axis_that_is_not_named_holds_replicas():
    grads, grid = jnp.array([[3.0, 4.0], [6.0, 8.0]]), mesh_of(x=2, y=2)
    by_row = mapped(gradtx.across_shards(CLIP, "y"), jax.P("x", "y"), grid)(grads)
    assert_close(by_row, np.array([[0.6, 0.8]] * 2))
    together = mapped(gradtx.across_shards(CLIP, ("x", "y")), jax.P("x", "y"), grid)(grads)
    assert_close(together, grads / 125**0.5)


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.apply_if_finite(gradtx.sgd(1.0), 3),
        gradtx.MultiSteps(gradtx.sgd(1.0), 1, should_skip_update_fn=gradtx.skip_not_finite),
    ],
    ids=lambda tx: tx.name,
)
def test_all_shards_skip_a_step_that_one_cannot_take(tx):
    grads, tx = jnp.array([1.0, 2.0, jnp.inf, 3.0]), gradtx.across_shards(tx, "x")
    assert not mapped(tx, jax.P("x"))(grads).any()
    assert not jax.pmap(functools.partial(first_update, tx), "x")(grads).any()
    assert_close(mapped(tx, jax.P("x"))(jnp.ones(4)), -np.ones(4))


class by_plain_sum(gradtx.Rule):
    def direction(self, g, leaf):
        return g / jnp.sum(g * g)


class by_total(gradtx.Rule):
    def direction(self, g, leaf):
        return g / gradtx.numerics.total(g * g)


@pytest.mark.parametrize(
    "tx",
    [
        by_plain_sum(),
        gradtx.chain(optax.clip_by_global_norm(1.0)),
        gradtx.stateless_with_tree_map(lambda g, _: jnp.cumsum(g, -1)),
        gradtx.scale_by_factored_rms(min_dim_size_to_factor=8),
    ],
    ids=lambda tx: tx.name,
)
def test_what_mixes_a_shards_elements_is_refused(tx):
    with pytest.raises(ValueError, match="across_shards cannot give its one-device result"):
        mapped(gradtx.across_shards(tx, "x"))(PARAMS)


@pytest.mark.parametrize(
    "tx",
    [by_total(), gradtx.chain(optax.adam(0.1)), gradtx.chain(optax.chain(CLIP))],
    ids=lambda tx: tx.name,
)
def test_other_peoples_links_work_where_they_can(tx):
    assert_close(mapped(gradtx.across_shards(tx, "x"))(PARAMS), first_update(tx, PARAMS))


def test_a_misspelt_axis_is_named_and_so_is_one_that_is_not_bound():
    with pytest.raises(ValueError, match=r"no axis 'z' here, only \['x'\]"):
        mapped(gradtx.across_shards(CLIP, "z"))(PARAMS)
    with pytest.raises(ValueError, match=r"no axis 'x' here. Call update inside a shard_map"):
        first_update(gradtx.across_shards(CLIP, "x"), PARAMS)


def test_a_derivative_spans_the_shards():
    def score(update, grads):
        return gradtx.tree.vdot(update(grads), GRADIENTS[0])

    across = jax.grad(functools.partial(score, mapped(gradtx.across_shards(CLIP, "x"))))
    whole = jax.grad(
        functools.partial(score, functools.partial(first_update, optax.clip_by_global_norm(1.0)))
    )
    assert_close(across(PARAMS), whole(PARAMS), atol=1e-6)
