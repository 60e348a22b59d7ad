"""`apply_gradients` gives what `update` and `apply_updates` give."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.devices.meshes import GRADIENTS, PARAMS, both_axis_types, mesh_of, place, same_sharding
from tests.support import assert_close, central_differences, draw, draws, stack, train

ADAMW = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.1, weight_decay=0.5))
WINDOWS = gradtx.MultiSteps(ADAMW, 3)
LABELS = {"b": "b", "w": "w"}
CASES = {
    "alone": WINDOWS,
    "after a link": gradtx.chain(gradtx.clip(0.5), WINDOWS),
    "before a decay": gradtx.chain(WINDOWS, gradtx.add_decayed_weights(0.1)),
    "before an average": gradtx.chain(WINDOWS, gradtx.ema(0.5)),
    "if finite": gradtx.apply_if_finite(WINDOWS, 9),
    "skipping": gradtx.MultiSteps(ADAMW, 2, should_skip_update_fn=gradtx.skip_not_finite),
    "two lengths": gradtx.partition({"b": gradtx.MultiSteps(ADAMW, 2), "w": WINDOWS}, LABELS),
    "beside another": gradtx.partition({"b": ADAMW, "w": WINDOWS}, LABELS),
    "beside zeros": gradtx.partition({"b": gradtx.set_to_zero(), "w": WINDOWS}, LABELS),
    "rounded": gradtx.stochastic_rounding(WINDOWS),
    "offloaded": gradtx.offload_state(WINDOWS),
    "a schedule function": gradtx.MultiSteps(gradtx.sgd(lambda count: 0.1 / (1 + count)), 2),
}


def applied(tx, params, gradients, wrap=lambda f: f):
    state, step = tx.init(params), wrap(functools.partial(gradtx.apply_gradients, tx))
    for grads in gradients:
        params, state = step(grads, state, params)
    return params, state


@pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("name", CASES)
def test_accumulation_in_any_place(name, dtype):
    gradients = draws(7, dtype)
    if name in ("if finite", "skipping"):
        gradients[2]["b"][0] = np.nan
    tx, params = CASES[name], draw(0, dtype)
    ours, theirs = applied(tx, params, gradients, jax.jit), train(tx, params, gradients)
    assert_close(*((params, state.links) for params, state in (ours, theirs)), atol=1e-6)


def test_the_window_is_one_step_on_its_mean():
    gradients = draws(3)
    mean = jax.tree.map(lambda *gs: np.mean(gs, 0), *gradients)
    assert_close(applied(WINDOWS, draw(0), gradients[:2])[0], draw(0), rtol=0)
    assert_close(applied(WINDOWS, draw(0), gradients)[0], train(ADAMW, draw(0), [mean])[0])


def test_a_step_that_only_accumulates_does_not_touch_the_params():
    # Adding a zero would turn −0 into 0.
    params, _ = applied(WINDOWS, jnp.array(-0.0), [1.0], jax.jit)
    assert np.signbit(params)


@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.MultiSteps(optax.adam(0.1), 2)])
def test_optax_keeps_its_own_state(tx):
    expected = train(tx, draw(0), draws(2), lib=optax)
    assert_close(applied(tx, draw(0), draws(2)), expected)


@pytest.mark.parametrize("lib", [gradtx, optax])
def test_a_bare_pair(lib):
    init, update = lib.sgd(0.5)
    assert gradtx.apply_gradients((init, update), 1.0, init(2.0), 2.0)[0] == 1.5


def test_extra_arguments():
    tx = gradtx.polyak_sgd(max_learning_rate=9.0)
    assert gradtx.apply_gradients(tx, 2.0, tx.init(1.0), 1.0, value=4.0)[0] == -1


def test_lookahead_params():
    tx, params = gradtx.lookahead(gradtx.sgd(1.0), 1, 0.25), gradtx.LookaheadParams(1.0, 1.0)
    assert gradtx.apply_gradients(tx, 2.0, tx.init(params), params)[0] == (0.5, 0.5)


def test_a_subclass_keeps_its_own_update():
    class doubled(gradtx.scale):
        def update(self, updates, state, params=None):
            return super().update(2 * updates, state, params)

    tx = doubled(-1.0)
    assert gradtx.apply_gradients(tx, 1.0, tx.init(0.0), 0.0)[0] == -2


def test_other_leaves_are_returned_as_they_are():
    model = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    params = {"model": model, "name": "net", "steps": np.int32(3), "idle": 1.0}
    grads = dict.fromkeys(params) | {"model": eqx.filter(model, eqx.is_array)}
    new, _ = applied(gradtx.MultiSteps(gradtx.sgd(0.5), 2), params, [grads] * 2)
    assert (new["name"], new["steps"], new["idle"]) == ("net", 3, 1.0)
    assert new["model"].activation is model.activation
    assert_close(new["model"].layers[0].weight, model.layers[0].weight / 2)


def test_sparse_rows():
    grads = gradtx.SparseRows(np.array([1]), np.ones((1, 2), np.float32), (3, 2))
    for tx in gradtx.sgd(1.0), gradtx.MultiSteps(gradtx.sgd(2.0), 2):
        params, _ = applied(tx, jnp.zeros((3, 2)), [grads] * 2)
        assert params.tolist() == [[0, 0], [-2, -2], [0, 0]]


@both_axis_types
@pytest.mark.parametrize("split", [False, True])
def test_four_devices(kind, split):
    tx = gradtx.MultiSteps(ADAMW, 2)
    specs = [jax.P()] * split
    params, *gradients = (place(tree, mesh_of(kind), *specs) for tree in (PARAMS, *GRADIENTS))
    result, _ = applied(gradtx.shard_state(tx, "x") if split else tx, params, gradients, jax.jit)
    assert_close(result, train(tx, PARAMS, GRADIENTS)[0], atol=1e-6)
    assert same_sharding(result, params)


@pytest.mark.exhaustive
def test_the_meta_gradient(x64):
    def end(tx):
        def step(carry, grads):
            grads = gradtx.tree.add(grads, carry[0])
            return gradtx.apply_gradients(tx, grads, *carry[::-1]), None

        start = draw(0, float)
        (params, _), _ = jax.lax.scan(step, (start, tx.init(start)), stack(draws(6, float)))
        return gradtx.tree.vdot(params, params)

    def by_rate(rate):
        return end(gradtx.set_hyperparameter(WINDOWS, "learning_rate", rate))

    assert_close(jax.grad(by_rate)(0.1), central_differences(jax.jit(by_rate), 0.1), rtol=1e-6)


def test_arguments_in_the_wrong_order():
    params, tx = draw(0), gradtx.sgd(0.1)
    with pytest.raises(TypeError, match="the first argument must be a transformation"):
        gradtx.apply_gradients(params, params, tx.init(params), tx)
    with pytest.raises(TypeError, match=r"apply_gradients\(tx, grads, state, params\)"):
        gradtx.apply_gradients(tx, params, params, tx.init(params))
    with pytest.raises(TypeError, match="params is None"):
        gradtx.apply_gradients(tx, params, tx.init(params), None)
