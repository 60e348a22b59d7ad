"""The interface for writing a rule of one's own."""

import jax
import jax.numpy as jnp
import pytest

import gradtx
from tests.support import assert_close, outputs


class pull_to_start(gradtx.Rule):
    """Has a slot that copies the params, and reads a summary, the step and an extra argument."""

    strength: gradtx.Hyper = gradtx.hyper(1.0, at_least=0)
    weights: dict = gradtx.data(None)

    needs_params = True
    extra_args = ("value",)

    def slots(self):
        return {"origin": gradtx.Slot(lambda param: param)}

    def summarize(self, grads):
        return gradtx.global_norm(grads)

    def accumulate(self, g, leaf):
        return {"origin": leaf.origin}

    def direction(self, g, leaf):
        pull = self.strength * (leaf.param - leaf.origin) * leaf.step
        return self.weights["g"] * leaf.extra["value"] * g / leaf.summary + pull


def test_a_rule_sees_what_it_asks_for_and_is_differentiable():
    def update(tx):
        return tx.update([3.0, 4.0], tx.init([1.0, 1.0]), [2.0, 1.0], value=10.0)[0]

    tx = pull_to_start(0.5, {"g": 2.0})
    assert_close(update(tx), [12.5, 16.0])
    slopes = jax.grad(lambda tx: sum(update(tx)))(tx)
    assert_close((slopes.strength, slopes.weights), (1.0, {"g": 14.0}))


def test_a_slot_that_copies_the_params_has_its_own_buffer():
    param = jnp.ones(3)
    origin = pull_to_start().init(param).origin
    assert origin.unsafe_buffer_pointer() != param.unsafe_buffer_pointer()


def test_a_missing_or_misspelt_extra_argument_is_named():
    tx = gradtx.chain(pull_to_start(), gradtx.sgd(0.1))
    with pytest.raises(TypeError, match=r"pull_to_start needs update\(..., value=...\)"):
        tx.update(1.0, tx.init(0.0), 0.0)
    with pytest.raises(TypeError, match=r"'valeu' of update. Did you mean 'value'"):
        tx.update(1.0, tx.init(0.0), 0.0, valeu=1.0)


def test_an_undeclared_field_is_refused():
    with pytest.raises(TypeError, match="declare the field 'nesterov' with"):

        class Careless(gradtx.Rule):
            nesterov: bool = False


@pytest.mark.parametrize(
    ("accumulate", "direction", "complaint"),
    [
        (lambda g: {"other": g}, lambda g: g, r"returned \['other'\], not \['total'\]"),
        (lambda g: {"total": g.sum()}, lambda g: g, r"total has shape \(\), not \(2,\)"),
        (lambda g: {"total": 1j * g}, lambda g: g, "cannot go in the real slot"),
        (lambda g: {"total": g}, lambda g: g[:, None], r"the direction has shape \(2, 1\)"),
    ],
)
def test_a_rule_that_breaks_its_contract_is_told_how(accumulate, direction, complaint):
    class Broken(gradtx.Rule):
        def slots(self):
            return {"total": gradtx.Slot()}

        def accumulate(self, g, leaf):
            return accumulate(g)

        def direction(self, g, leaf):
            return direction(g)

    with pytest.raises(ValueError, match=complaint):
        outputs(Broken(), [jnp.ones(2)])


def test_a_pair_of_functions_is_a_transformation():
    def update(grads, total, params=None):
        return jax.tree.map(lambda g: g + total, grads), total + 1

    tx = gradtx.GradientTransformation(lambda params: jnp.zeros(()), update)
    assert_close(outputs(tx, [1.0, 1.0]), [1.0, 2.0])
    assert tx == gradtx.GradientTransformation(init=tx.init_fn, update=update)


def test_a_slot_cannot_take_a_name_that_the_leaf_has():
    class clock(gradtx.Rule):
        def slots(self):
            return {"time": gradtx.Slot()}

    with pytest.raises(ValueError, match="rename the slot 'time'"):
        clock().init(0.0)
