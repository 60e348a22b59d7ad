"""What the recorded outputs do not show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx.dialects import caffe2, libtorch, sonnet, torch
from tests.support import assert_close, draw, draws, outputs, train


def test_only_libtorch_allows_nesterov_with_dampening():
    options = {"lr": 1.0, "momentum": 0.5, "dampening": 0.5, "nesterov": True}
    # b is 2 and then 0.5·2 + 0.5·4 = 3, and each step is −(g + 0.5·b).
    assert_close(outputs(libtorch.sgd(**options), [2.0, 4.0]), [-3.0, -5.5])
    for refused in (options, {"nesterov": True}, {"nesterov": True, "momentum": 0}):
        with pytest.raises(ValueError, match="sgd: nesterov needs a momentum"):
            torch.sgd(**refused)


def test_a_momentum_of_zero_ignores_dampening_and_keeps_its_buffer():
    tx = torch.sgd(1.0, momentum=0, dampening=0.5)
    assert_close(outputs(tx, [2.0, 4.0]), [-2.0, -4.0])
    assert "trace" in tx.init(0.0).links
    assert not torch.sgd(1.0).init(0.0).links


def test_torch_adam_can_decouple_its_decay():
    adam = torch.adam(0.1, weight_decay=0.3, decoupled_weight_decay=True, fused=True)
    adamw = torch.adamw(0.1, weight_decay=0.3)
    assert_close(train(adam, draw(0), draws(3)), train(adamw, draw(0), draws(3)))


def test_torch_refuses_unknown_options_and_bad_betas():
    with pytest.raises(TypeError, match="adam has no argument 'weight_deacy'"):
        torch.adam(weight_deacy=0.1)
    with pytest.raises(ValueError, match="adamw: betas must be a pair"):
        torch.adamw(betas=0.9)
    with pytest.raises(ValueError, match=r"adam: betas\[1\] must be .* below 1, got 1.0"):
        torch.adam(betas=(0.9, 1.0))


@pytest.mark.parametrize("optimizer", [torch.adamw, torch.sgd, torch.rprop, libtorch.adam])
@pytest.mark.parametrize(
    "call",
    [
        lambda f: f([{"params": jnp.ones(2), "lr": 0.1}, {"params": jnp.ones(2)}]),
        lambda f: f([{"params": [jnp.ones(2)]}]),
        lambda f: f(lr=[{"params": draw(0), "lr": 0.1}]),
        lambda f: f(draw(0), lr=0.1),
        lambda f: f(params=draw(0)),
        lambda f: f({"w": -np.ones(2)}),
        lambda f: f(iter([np.ones(2)])),
    ],
)
def test_params_in_torchs_place_are_told_where_to_go(optimizer, call):
    with pytest.raises((TypeError, ValueError), match=r"tx.init\(params\).* gradtx.partition"):
        call(optimizer)


def test_rates_in_the_form_of_params_are_not_taken_for_them():
    rates, ones = [{"params": np.array([1.0, 2.0])}], [{"params": jnp.ones(2)}]
    assert_close(outputs(torch.sgd(rates), [ones]), [[{"params": np.array([-1.0, -2.0])}]])
    with pytest.raises(ValueError, match=r"sgd: lr must be [^?]*$"):
        torch.sgd({"a": -0.1})


def test_a_leaf_that_joins_late_takes_a_first_step_of_the_usual_size():
    late = {"a": 1.0, "b": None}
    for tx in (torch.adam(0.1), gradtx.count_per_leaf(gradtx.adam(0.1))):
        params, _ = train(tx, {"a": 0.0, "b": 0.0}, [late] * 5 + [{"a": 1.0, "b": 1.0}])
        assert_close(params, {"a": -0.6, "b": -0.1})


def test_sonnet_refuses_another_dtype_and_no_params():
    tx, params = sonnet.rmsprop(0.1), {"w": jnp.ones(2)}
    with pytest.raises(ValueError, match=r"params\['w'\] has dtype float16, but .* float32"):
        tx.update({"w": jnp.ones(2, jnp.float16)}, tx.init(params), params)
    with pytest.raises(ValueError, match="params are empty"):
        tx.init([])


def test_caffe2_wants_equal_sizes_and_not_equal_shapes():
    assert caffe2.learning_rate_adaption(1.0, np.ones((2, 2)), np.ones(4), 0.5) == 0.5
    with pytest.raises(ValueError, match="grad has size 3, but effgrad has size 1"):
        caffe2.learning_rate_adaption(1.0, np.ones(3), np.ones(1))


def test_caffe2_has_a_derivative_at_a_zero_gradient():
    slope = jax.grad(lambda g: caffe2.learning_rate_adaption(1.0, g, jnp.array([3.0, 4.0])))
    assert_close(slope(jnp.zeros(2)), -0.01 * np.array([0.6, 0.8]) / 1e-12)
