import pickle

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st

import gradtx
from gradtx.meta import learnable, unroll
from tests.support import assert_close

SCHEDULE = gradtx.warmup_cosine_decay_schedule(0, 0.1, 10, 100, end_value=0.01)


def test_only_the_chosen_numbers_are_leaves_on_log_and_logit_scales():
    tx = gradtx.chain(gradtx.scale(-2.0), gradtx.adamw({"a": 0.1, "b": np.full(2, 0.2)}))
    chosen = learnable(tx, "learning_rate", "b2", "step_size")
    expected = {
        "learning_rate": [np.log(0.1), np.log([0.2, 0.2])],
        "b2": [np.log(999)],
        "step_size": [-2],
    }
    assert_close(chosen.free, expected, rtol=1e-6)
    assert len(jax.tree.leaves(chosen)) == 4
    assert_close(jax.jit(lambda x: x.optimizer)(pickle.loads(pickle.dumps(chosen))), tx, 1e-6)


def test_a_schedule_gives_its_values_or_a_named_field():
    values = learnable(gradtx.sgd(SCHEDULE), "learning_rate")
    assert_close(values.free, {"learning_rate": list(np.log([0.1, 0.01]))})
    doubled = jax.tree.map(lambda x: x + np.log(2), values).values["learning_rate"]
    assert_close(doubled(jnp.arange(100)), 2 * SCHEDULE(jnp.arange(100)))
    length = learnable(gradtx.sgd(SCHEDULE), "learning_rate.warmup_steps")
    assert_close(jax.tree.leaves(length), [np.log(10)])


def test_a_custom_rules_weights_can_be_chosen():
    class affine(gradtx.Rule):
        weights: dict = gradtx.data()

        def direction(self, g, leaf):
            return self.weights["gain"] * g

    tx = learnable(gradtx.chain(affine({"gain": -3.0}), gradtx.sgd(0.1)), "weights")
    assert_close(tx.update(1.0, tx.init(0.0))[0], 0.3)
    assert jax.tree.leaves(tx) == [-3]


@hypothesis.given(st.floats(allow_nan=False, width=32))
def test_no_outer_step_leaves_the_range(shift):
    tx = learnable(gradtx.adam(0.1), "learning_rate", "b1", "b2", "eps")
    values = jax.tree.map(lambda x: x + shift, tx).values
    assert all(0 < value < np.inf for value in values.values())
    assert max(values["b1"], values["b2"]) < 1


def test_the_gradient_is_by_the_logarithm():
    def final(tx):
        return unroll(lambda p, _: p**2 / 2, tx, 1.0, steps=3).params

    slopes = jax.grad(final)(learnable(gradtx.sgd(0.5), "learning_rate"))
    assert_close(slopes.free, {"learning_rate": [0.5 * -3 * 0.5**2]})


@pytest.mark.parametrize(
    ("tx", "names", "complaint"),
    [
        (gradtx.adam(0.1), [], "name what to learn"),
        (gradtx.adam(0.1), ["lr"], "'lr' is not a hyperparameter here"),
        (gradtx.adam(0.1), ["eps_root"], "edge of its range"),
        (gradtx.adam(lambda n: 0.1), ["learning_rate"], "plain function hides"),
        (gradtx.sgd(SCHEDULE), ["learning_rate.peak"], "no field 'peak'.*peak_value"),
        (gradtx.sgd(SCHEDULE), ["learning_rate", "learning_rate.peak_value"], "the same number"),
        (gradtx.MultiSteps(gradtx.sgd(0.1), 2), ["every_k_schedule"], "whole number"),
        (optax.adam(0.1), ["b1"], "only gradtx's optimizers"),
    ],
)
def test_a_bad_choice_is_named(tx, names, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        learnable(tx, *names)
