"""States of 0.1.0 whose form has changed since, and which `convert_state` brings up to date.

converted.jsonl holds what that release saved after three steps, and its next two updates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import gradtx
from tests.checkpoints import released
from tests.checkpoints.stores import every_store
from tests.support import assert_close, draw, train

FILE = released.FILE.with_name("converted.jsonl")


class Layer(NamedTuple):
    w: object
    b: object


def in_a_class(seed):
    tree = draw(seed)
    return Layer(tree["w"], None if seed in (2, 3) else tree["b"])


def in_bfloat16(seed):
    return draw(seed, jnp.bfloat16)


ADAM = gradtx.adam(0.1)
GROUPS = {"b": gradtx.set_to_zero(), "w": gradtx.scale_by_adam()}
AT_FIRST = gradtx.conditionally_transform(gradtx.freeze("b"), lambda step: step < 3)

# Each case has an optimizer, and a function from a seed to its params or gradients.
SAME_MATHS = {
    "counts in a class": (gradtx.dialects.torch.adam(0.1), in_a_class),
    "a window in a class": (gradtx.MultiSteps(ADAM, 2), in_a_class),
    "flatten in a class": (gradtx.flatten(ADAM), lambda seed: Layer(**draw(seed))),
    "flatten after a freeze": (gradtx.chain(gradtx.freeze("b"), gradtx.flatten(ADAM)), draw),
    "a needless copy": (
        gradtx.chain(gradtx.partition(GROUPS, {"b": "b", "w": "w"}), gradtx.sgd(0.01)),
        in_bfloat16,
    ),
}
CORRECTED = {
    "a gradient with a copy": (gradtx.chain(gradtx.zero_nans(), gradtx.scale(0.5)), in_bfloat16),
    "a step with no copy": (gradtx.scale(-0.01), in_bfloat16),
    "a conditional freeze": (gradtx.chain(AT_FIRST, ADAM), draw),
    "a frozen adversary": (gradtx.sam(ADAM, gradtx.chain(gradtx.freeze("b"), ADAM)), draw),
    "one norm for two parts": (
        gradtx.split_real_and_imaginary(gradtx.novograd(0.1)),
        lambda seed: draw(seed, np.complex64),
    ),
}
CASES = SAME_MATHS | CORRECTED
RECORDS = released.read(FILE)


def converted(case, restore=lambda state: state):
    (tx, make), saved = CASES[case], RECORDS[case]
    params = serialization.from_state_dict(make(0), saved["params"])
    return params, gradtx.convert_state(tx, restore(saved["state"]), params)


@pytest.mark.parametrize("case", CASES)
def test_it_has_todays_form(case):
    params, state = converted(case)
    fresh = CASES[case][0].init(params)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, fresh)


@pytest.mark.parametrize("case", SAME_MATHS)
def test_a_run_that_was_right_goes_on_as_it_did(case):
    (tx, make), (params, state) = CASES[case], converted(case)
    end, _ = train(tx, params, [make(4), make(5)], state)
    assert_close(serialization.to_state_dict(end), RECORDS[case]["end"], atol=1e-6)


@pytest.mark.parametrize("case", CORRECTED)
def test_a_run_that_was_wrong_keeps_its_state_and_goes_on(case):
    (tx, make), (params, state) = CASES[case], converted(case)
    kept = dict(jax.tree.leaves_with_path(state.links))
    for path, saved in jax.tree.leaves_with_path(RECORDS[case]["state"]["links"]):
        assert (kept[path] == saved).all()
    end, _ = train(tx, params, [make(4), make(5)], state)
    assert all((end[name] != params[name]).any() for name in params)


@every_store
def test_it_converts_from_every_store(store, tmp_path):
    case = "flatten in a class"
    _, state = converted(case, lambda saved: store(saved, saved, tmp_path))
    assert_close(state, converted(case)[1], rtol=0)


def test_8_bit_codes_mean_what_they_did():
    saved = RECORDS["8-bit codes"]
    assert_close(gradtx.State(**saved["state"]).nu[:64], saved["decoded"], rtol=1e-6)


def test_the_name_that_pickled_params_hold_still_finds_the_class():
    assert gradtx.LookaheadParams.__module__ == "gradtx.core.paired"
