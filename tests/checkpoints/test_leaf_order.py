"""State that lists the leaves in one vector keeps each element with its leaf."""

from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
from flax import serialization

import gradtx
from tests.support import assert_close, train


class Layer(NamedTuple):
    w: object
    b: object


W, B = np.float32([1, 2]), np.float32([-30, 40])
CASES = {
    "flatten": (gradtx.flatten(gradtx.adam(0.1)), [Layer(W, B), Layer(-W, B)]),
    "count_per_leaf": (gradtx.dialects.torch.adam(0.1), [Layer(W, None), Layer(W, None)]),
    "MultiSteps": (gradtx.MultiSteps(gradtx.sgd(0.1), 3), [Layer(W, None), Layer(W, None)]),
}


@pytest.mark.parametrize("with_target", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_named_tuple_that_is_restored_as_a_dict(case, with_target):
    tx, before = CASES[case]
    params, state = train(tx, Layer(W, B), before)
    expected, _ = train(tx, params, [Layer(W, B)], state)
    saved = serialization.to_state_dict(state)
    if with_target:
        saved = serialization.from_state_dict(tx.init(params._asdict()), saved)
    end, _ = train(tx, params._asdict(), [Layer(W, B)._asdict()], saved)
    assert_close(end, expected._asdict(), rtol=0)


def test_a_long_list_is_not_mistaken_for_the_dict_that_sorts_10_before_2():
    tx, params = gradtx.flatten(gradtx.sgd(1.0, 0.5)), list(np.arange(12, dtype=np.float32))
    with pytest.raises(ValueError, match="restore the params into those"):
        tx.update(serialization.to_state_dict(params), tx.init(params))


@pytest.mark.parametrize("case", CASES)
def test_a_state_that_records_no_order_is_refused_for_a_class(case):
    tx, _ = CASES[case]
    with pytest.raises(ValueError, match=r"in which order.*convert_state"):
        tx.update(Layer(W, B), tx.init(Layer(W, B)._asdict()), Layer(W, B))


def test_flatten_refuses_a_state_for_other_leaves():
    params = Layer(W, B)._asdict()
    old, new = (gradtx.chain(gradtx.freeze(k), CASES["flatten"][0]) for k in params)
    with pytest.raises(ValueError, match="flatten is for other leaves"):
        new.update(params, old.init(params), params)
    with pytest.raises(ValueError, match="flatten is for other leaves"):
        gradtx.convert_state(new, old.init(params), params)


def test_optaxs_vector_is_imported_in_its_own_order():
    theirs, ours = (lib.flatten(lib.adam(0.1)) for lib in (optax, gradtx))
    params, state = train(theirs, Layer(W, B), [Layer(W, B)], lib=optax)
    gradients = [jax.tree.map(np.cos, params)]
    end, _ = train(ours, params, gradients, gradtx.from_optax(ours, state, params))
    assert_close(end, train(theirs, params, gradients, state, lib=optax)[0])
