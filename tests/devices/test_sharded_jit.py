"""What a sharded step exchanges, and where its state lies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.devices.meshes import (
    GRADIENTS,
    PARAMS,
    both_axis_types,
    collectives,
    jitted_train,
    mesh_of,
    place,
    same_sharding,
    share_on_one_device,
)
from tests.support import assert_close, step

pytestmark = both_axis_types

ADAMW = gradtx.adamw(0.1)
CLIPPED = gradtx.chain(gradtx.clip_by_global_norm(1.0), ADAMW)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (ADAMW, []),
        (gradtx.MultiSteps(gradtx.rmsprop(0.1, centered=True), 2), []),
        (gradtx.quantize_state(ADAMW), []),
        (CLIPPED, ["all-reduce"]),
        (gradtx.apply_if_finite(ADAMW, 3), ["all-reduce"]),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_only_a_global_norm_communicates_and_only_once(tx, expected, kind):
    tree = {"b": jnp.ones(3), "v": jnp.ones((256, 64), jnp.bfloat16), "w": jnp.ones((512, 64))}
    params = place(tree, mesh_of(kind))
    assert collectives(functools.partial(step, tx), params, tx.init(params), params) == expected


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_the_norm_of_shards_holds_for_every_finite_size(size, kind):
    grads = place(jax.tree.map(lambda g: g * np.float32(size), PARAMS), mesh_of(kind))
    expected = size * np.linalg.norm(np.concatenate([x.ravel() for x in PARAMS.values()]))
    assert_close(gradtx.global_norm(grads), float(expected))


def test_clipping_gives_one_devices_result(kind):
    params, *gradients = (place(tree, mesh_of(kind)) for tree in (PARAMS, *GRADIENTS))
    result, state = jitted_train(CLIPPED, params, gradients)
    assert_close(result, jitted_train(CLIPPED, PARAMS, GRADIENTS)[0], atol=1e-6)
    assert same_sharding([state.mu, jax.jit(CLIPPED.init)(params).nu], [params, params])


def test_factored_and_matrix_state_follows_its_parameter(kind):
    param = place(jnp.ones((256, 128)), mesh_of(kind), jax.P("x"))
    for init in (lambda tx: tx.init(param), lambda tx: jax.jit(tx.init)(param)):
        assert share_on_one_device(init(gradtx.adafactor()).v_col) == 0.25
        assert share_on_one_device(init(gradtx.shampoo(0.1)).left) == 0.25
        assert share_on_one_device(init(gradtx.galore(0.1, rank=4)).projector) == 0.25
        assert share_on_one_device(init(gradtx.muon(0.1))) < 0.26
