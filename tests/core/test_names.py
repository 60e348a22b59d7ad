"""A name means one thing, whatever the params and a user's rule call their own things."""

import jax.numpy as jnp
import pytest

import gradtx
from tests.support import outputs, train


class passing(gradtx.Rule):
    def conclude(self, sums, tree):
        return tree.others

    def direction(self, g, leaf):
        return g


@pytest.mark.parametrize(
    ("methods", "name"),
    [
        ({"accumulate": lambda self, g, leaf: {"step": g}}, "step"),
        ({"shared": lambda self: {"time": 0.0}}, "time"),
        ({"shared": lambda self: {"n": 0.0}, "accumulate": lambda self, g, leaf: {"n": g}}, "n"),
        ({"shared": lambda self: {"n": 0.0}, "slots": lambda self: {"n": gradtx.Slot()}}, "n"),
    ],
)
def test_two_things_cannot_be_one_attribute_of_a_leaf(methods, name):
    with pytest.raises(ValueError, match=f"leaf.{name} is taken, so rename the .* '{name}'"):
        outputs(type("clashing", (passing,), methods)(), [1.0])


def rule_with_field(name, field):
    return type("rule", (passing,), {"__annotations__": {name: object}, name: field})


@pytest.mark.parametrize("name", ["name", "init", "slots", "direction", "walk", "sequential"])
@pytest.mark.parametrize("declare", [gradtx.hyper, gradtx.static])
def test_a_field_cannot_take_a_name_that_the_base_class_uses(declare, name):
    with pytest.raises(TypeError, match=f"uses the name '{name}', so rename that field"):
        rule_with_field(name, declare(1.0))


def test_a_field_may_be_named_start():
    assert outputs(rule_with_field("start", gradtx.hyper(1.0))(), [2.0]) == [2]


def test_an_inner_transformation_cannot_hide_the_parameter():
    with pytest.raises(ValueError, match="rename the field 'param'"):
        rule_with_field("param", gradtx.data())(gradtx.identity()).init(0.0)


@pytest.mark.parametrize("params", [{"scale": 1.0}, {"norm": {"scale": 1.0, "trace": 1.0}}])
def test_an_attribute_of_the_state_is_never_a_parameter_of_that_name(params):
    sgd = gradtx.sgd(0.1, 0.9)
    tx = gradtx.chain(sgd, gradtx.scale_by_adam(), gradtx.reduce_on_plateau())
    _, state = tx.update(params, tx.init(params), value=1.0)
    assert state.scale == 1
    assert state.trace == params
    with pytest.raises(AttributeError, match="0 links store 'scale'"):
        _ = sgd.init(params).scale


@pytest.mark.parametrize("group", ["trace", "scale_by_adam", "scale", "other"])
def test_a_group_may_bear_a_links_name(group):
    tx = gradtx.named_chain((group, gradtx.trace(0.5)), (f"{group}_2", gradtx.scale_by_adam()))
    state = tx.init({"mu": 0.0})
    assert state.trace == state.mu == {"mu": 0}


def test_a_line_searchs_value_is_found_beside_a_parameter_of_that_name():
    assert gradtx.lbfgs().init({"value": jnp.ones(2), "query": jnp.ones(2)}).value == jnp.inf


@pytest.mark.parametrize(
    ("mask", "frozen"),
    [
        ("w[0]", ["w[0]"]),
        ("*[0]", ["w[0]"]),
        ("w[01]", ["w0"]),
        ({"w0", "w[0]"}, ["w0", "w[0]"]),
        *((empty, []) for empty in ([], (), set())),
    ],
)
def test_a_pattern_names_what_it_spells_and_none_name_nothing(mask, frozen):
    params = {"w0": 1.0, "w[0]": 1.0}
    end, _ = train(gradtx.chain(gradtx.freeze(mask), gradtx.sgd(1.0)), params, [params])
    assert [name for name in params if end[name] == 1] == frozen
    (decayed,) = outputs(gradtx.add_decayed_weights(1.0, mask), [params], params)
    assert [name for name in params if decayed[name] == 2] == frozen
