import jax
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import gradtx
from tests.contract.catalogue import every_transformation, has_link
from tests.support import assert_close, draw, draws, train

FALLING = gradtx.linear_schedule(8.0, 0.0, 8)


@every_transformation
def test_every_hyperparameter_can_be_read_and_set_under_its_listed_name(tx):
    if has_link(tx, "inject_hyperparams"):
        pytest.skip("it keeps them in the state; see test_inject.py")
    listed = gradtx.hyperparameters(tx)
    coefficients = sum(np.size(getattr(link, "ns_coeffs", ())) for link in tx.walk())
    assert len(jax.tree.leaves(listed)) == len(jax.tree.leaves(tx)) - coefficients
    for name, value in listed.items():
        assert gradtx.get_hyperparameter(tx, name) == value
        assert gradtx.set_hyperparameter(tx, name, value) == tx


def test_a_schedule_is_read_at_the_count_of_its_own_updates():
    tx = gradtx.MultiSteps(gradtx.apply_if_finite(gradtx.sgd(FALLING), 5), lambda n: n + 1)
    _, state = train(tx, 0.0, [1.0, float("nan"), 1.0, 1.0, 1.0, 1.0, 1.0])
    current = gradtx.hyperparameters(tx, state)
    assert current == {"every_k_schedule": 4, "max_consecutive_errors": 5, "learning_rate": 6}


def test_a_number_and_a_schedule_can_replace_each_other_in_mid_run():
    tx = gradtx.sgd(1.0, momentum=0.0)
    params, state = train(tx, 0.0, [1.0] * 2)
    tx = gradtx.set_hyperparameter(tx, "learning_rate", FALLING)
    params, state = train(tx, params, [1.0], state)
    tx = gradtx.set_hyperparameter(tx, "learning_rate", 1)
    tx = gradtx.set_hyperparameter(tx, "momentum", 0.5)
    assert train(tx, params, [1.0], state)[0] == -2 - 6 - 1.5


def test_a_name_that_several_links_have_needs_its_owner():
    shared = gradtx.adam(0.1)
    tx = gradtx.partition({"b": shared, "w": shared}, {"b": "b", "w": "w"})
    with pytest.raises(
        ValueError, match=r"names several .* \['b/learning_rate', 'w/learning_rate'\]"
    ):
        gradtx.get_hyperparameter(tx, "learning_rate")
    with pytest.raises(ValueError, match="'lr' is not a hyperparameter here"):
        gradtx.set_hyperparameter(tx, "lr", 0.1)
    params, _ = train(gradtx.set_hyperparameter(tx, "b/learning_rate", 0), draw(0), draws(1))
    assert_close(params["b"], draw(0)["b"])
    assert (params["w"] != draw(0)["w"]).all()
    twice = gradtx.chain(gradtx.scale(2), gradtx.scale(3))
    assert gradtx.hyperparameters(twice) == {"scale/step_size": 2, "scale_2/step_size": 3}


def test_a_dialect_answers_to_its_own_names_and_checks_new_values():
    tx = gradtx.dialects.torch.rmsprop(momentum=0.5)
    expected = {"weight_decay": 0, "alpha": 0.99, "eps": 1e-8, "momentum": 0.5, "lr": 0.01}
    assert gradtx.hyperparameters(tx) == expected | {"initial_scale": 0}
    assert gradtx.get_hyperparameter(tx, "learning_rate") == 0.01
    with pytest.raises(ValueError, match=r"rmsprop: alpha must be .* got 1.5"):
        gradtx.set_hyperparameter(tx, "alpha", 1.5)


def test_a_meta_gradient_is_read_by_name_and_can_train_the_optimizer():
    tx = gradtx.sgd(0.25)
    slopes = jax.grad(lambda tx: train(tx, 1.0, [2.0])[0] ** 2)(tx)
    assert gradtx.get_hyperparameter(slopes, "learning_rate") == -2
    assert train(gradtx.sgd(0.125), tx, [slopes])[0] == gradtx.sgd(0.5)


def test_a_wrong_argument_is_named_with_what_to_pass():
    tx, get = gradtx.sgd(0.1), gradtx.get_hyperparameter
    run = TrainState.create(apply_fn=None, params=draw(0), tx=tx)
    for call, complaint in [
        (lambda: get(tx, "learning_rate", run), "get_hyperparameter: state .* its .opt_state"),
        (lambda: gradtx.hyperparameters(tx, {"opt_state": run.opt_state}), r"its \['opt_state'\]"),
        (lambda: get(tx, "learning_rate", run.params), "got a dict. Pass what tx.init"),
        (lambda: get(run, "learning_rate"), "tx must be .* got a TrainState. Pass its .tx"),
        (lambda: get(tx, run.opt_state, "learning_rate"), "second argument must be a name"),
        (
            lambda: gradtx.set_hyperparameter(run.opt_state, "learning_rate", 1),
            "optimizer that holds",
        ),
        (lambda: gradtx.hyperparameters(optax.sgd(0.1)), "other libraries' optimizers"),
    ]:
        with pytest.raises(TypeError, match=complaint):
            call()


@pytest.mark.parametrize("make", [gradtx.muon, gradtx.schedule_free_adamw])
def test_a_learning_rate_that_two_links_hold_is_one_hyperparameter(make):
    tx = make(0.25)
    assert gradtx.get_hyperparameter(tx, "learning_rate") == 0.25
    assert jax.jit(lambda tx: gradtx.get_hyperparameter(tx, "learning_rate"))(tx) == 0.25
    assert gradtx.set_hyperparameter(tx, "learning_rate", 0.5) == make(0.5)


def test_muons_own_rate_for_adam_has_its_own_name():
    tx = gradtx.muon(0.25, adam_learning_rate=0.125)
    expected = gradtx.muon(0.5, adam_learning_rate=0.125)
    assert gradtx.set_hyperparameter(tx, "learning_rate", 0.5) == expected
    assert gradtx.get_hyperparameter(tx, "others/learning_rate") == 0.125
    apart = gradtx.set_hyperparameter(gradtx.muon(0.25), "others/learning_rate", 0.5)
    with pytest.raises(ValueError, match=r"different values.*their sum"):
        gradtx.get_hyperparameter(apart, "learning_rate")
