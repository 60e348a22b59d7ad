"""What the costly properties leave out is made of what they cover, and fits together."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from tests.contract.catalogue import (
    QUICK,
    REPRESENTATIVES,
    TRANSFORMATIONS,
    for_each,
    kind,
    representatives,
)
from tests.support import draw, step

COVERED = {kind(link) for name in REPRESENTATIVES for link in TRANSFORMATIONS[name].walk()}
ALIASES = [name for name in TRANSFORMATIONS if name not in REPRESENTATIVES]


def assert_a_step_keeps_all_types(tx, params):
    state = jax.eval_shape(tx.init, params)
    result = jax.eval_shape(functools.partial(step, tx), params, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(result, (params, state))


@for_each(ALIASES)
def test_an_alias_is_made_of_covered_links_and_traces(tx):
    assert [link.name for link in tx.walk() if kind(link) not in COVERED] == []
    assert_a_step_keeps_all_types(tx, draw(0))


@for_each(ALIASES, quick=())
def test_an_alias_traces_on_16_bit_and_on_complex_leaves(tx):
    for dtype in (jnp.bfloat16, np.complex64):
        assert_a_step_keeps_all_types(tx, draw(0, dtype))


def test_a_new_class_or_flag_gets_every_property_and_a_new_alias_does_not(monkeypatch):
    class halve(gradtx.Rule):
        def direction(self, g, leaf):
            return g / 2

    new = {
        "class": halve(),
        "flag": gradtx.scale_by_belief(nesterov=True),
        "alias": gradtx.adam(0.5, b1=0.3),
    }
    for name, tx in new.items():
        monkeypatch.setitem(TRANSFORMATIONS, name, tx)
    assert new.keys() & representatives() == {"class", "flag"}


def test_the_quick_cases_exist():
    assert QUICK - TRANSFORMATIONS.keys() == set()
