import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.support import assert_close, outputs, train

PARAMS = {"body": {"bias": 1.0, "kernel": np.ones((1, 1), np.float32)}, "head": [1.0, 1.0]}
BODY = [True, True, False, False]


@pytest.mark.parametrize(
    ("mask", "selected"),
    [
        ({"body": {"bias": True, "kernel": False}, "head": [False, np.True_]}, [1, 0, 0, 1]),
        ({"body": jnp.array(True), "head": False}, BODY),
        (True, [1, 1, 1, 1]),
        (lambda params: jax.tree.map(lambda p: p.ndim > 1, params), [0, 1, 0, 0]),
        (lambda params: {"body": jnp.array(1) > 0, "head": False}, BODY),
        ("body", BODY),
        ("*/bias", [1, 0, 0, 0]),
        (["ker*", "head/1"], [0, 1, 0, 1]),
        (re.compile(r"\d$"), [0, 0, 1, 1]),
        (gradtx.by_path({"bias": False, "body": True}, default=False), [0, 1, 0, 0]),
    ],
)
def test_kinds_of_mask(mask, selected):
    for tx in (gradtx.masked(gradtx.scale(2.0), mask), gradtx.add_decayed_weights(1.0, mask)):
        (updates,) = outputs(tx, [PARAMS], PARAMS)
        assert [u.item() - 1 for u in jax.tree.leaves(updates)] == selected


@pytest.mark.parametrize(
    ("mask", "complaint"),
    [
        ("bais", "'bais', which matches no leaf"),
        ({"body": True}, r"no value for params\['head'\]\[0\]"),
        ({"body": True, "haed": False}, r"params\['haed'\], which does not exist"),
        ({"body": "yes", "head": False}, "'yes', not a bool"),
        (gradtx.by_path({"body": True}), r"no pattern for params\['head'\]"),
        (lambda params: jax.tree.map(lambda p: p.sum() > 0, params), "cannot depend on traced"),
        (np.array([True, False]), "one value for a whole leaf"),
    ],
)
def test_bad_masks(mask, complaint):
    with pytest.raises(ValueError, match=complaint):
        gradtx.freeze(mask).init(PARAMS)


def test_masking_a_whole_optimizer_is_refused_unless_the_rest_is_cared_for():
    half = gradtx.masked(gradtx.adam(0.1), "body")
    for tx in (
        half,
        gradtx.MultiSteps(half, 2),
        gradtx.chain(gradtx.scale(0.5), optax.clip(1.0), half),
        gradtx.chain(half, gradtx.scale_by_schedule(lambda count: 1.0)),
        gradtx.masked(optax.adam(0.1), "body"),
    ):
        with pytest.raises(
            ValueError, match=r"params\['head'\]\[0\] is outside .*freeze.*partition"
        ):
            tx.init(PARAMS)
    zeros = [gradtx.masked(lib.set_to_zero(), "head") for lib in (gradtx, optax)]
    for rest in (gradtx.freeze("head"), *zeros):
        assert train(gradtx.chain(half, rest, optax.clip(1.0)), PARAMS, [PARAMS])[0]["head"] == [
            1,
            1,
        ]


@pytest.mark.parametrize("lib", [gradtx, optax])
def test_a_masked_direction_or_a_second_masked_optimizer_is_fine(lib):
    direction = gradtx.chain(gradtx.masked(lib.scale_by_adam(), "body"), lib.scale(-0.5))
    pair = gradtx.chain(gradtx.masked(lib.adam(0.5), "body"), gradtx.masked(lib.sgd(0.5), "head"))
    for tx in (direction, pair):
        assert train(tx, PARAMS, [PARAMS])[0]["head"] == [0.5, 0.5]


ADAMW, FREEZE = gradtx.adamw(0.1, weight_decay=0.5), gradtx.freeze("head")


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.chain(FREEZE, ADAMW),
        gradtx.chain(ADAMW, FREEZE),
        gradtx.chain(gradtx.chain(gradtx.clip_by_global_norm(1.0), FREEZE), ADAMW),
        gradtx.chain(FREEZE, optax.adamw(0.1, weight_decay=0.5)),
        gradtx.MultiSteps(gradtx.chain(FREEZE, ADAMW), 2),
        gradtx.chain(gradtx.apply_if_finite(FREEZE, 1), ADAMW),
        gradtx.chain(gradtx.partition({0: FREEZE}, 0), ADAMW),
    ],
)
def test_frozen_means_unchanged_with_no_state(tx):
    params, state = train(tx, PARAMS, [PARAMS] * 2)
    assert params["head"] == [1, 1]
    assert params["body"]["bias"] < 1
    assert "head" not in str([path for path, _ in jax.tree.leaves_with_path(state)])


def test_each_group_keeps_state_for_its_own_leaves():
    groups = {"slow": gradtx.sgd(0.1, 0.5), "fast": gradtx.sgd(1.0, 0.5)}
    state = gradtx.partition(groups, {"body": "slow", "head": "fast"}).init(PARAMS)
    assert state["fast"]["trace"]["trace"] == {
        "body": {"bias": None, "kernel": None},
        "head": [0, 0],
    }
    with pytest.raises(ValueError, match=r"params\['head'\]\[0\] has the label 'fats'"):
        gradtx.partition(groups, {"body": "slow", "head": "fats"}).init(PARAMS)


def test_extra_arguments_can_be_masked_too():
    def add_offsets(grads, state, params=None, *, offsets):
        return jax.tree.map(jnp.add, grads, offsets), state

    inner = gradtx.GradientTransformation(lambda _: (), add_offsets, returns="gradient")
    tx = gradtx.masked(inner, "head", mask_compatible_extra_args=True)
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), offsets=PARAMS)
    assert [u.item() for u in jax.tree.leaves(updates)] == [1, 1, 2, 2]


AT_FIRST = gradtx.conditionally_transform(gradtx.freeze("a"), lambda step: step < 3)
TWO = {"a": 1.0, "b": 1.0}


def test_a_conditional_freeze_ends():
    end, _ = train(gradtx.chain(AT_FIRST, gradtx.sgd(0.1)), TWO, [TWO] * 10)
    assert_close(end, {"a": 0.3, "b": 0.0}, atol=1e-6)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda *links: gradtx.chain(AT_FIRST, *links),
        lambda *links: gradtx.chain(gradtx.chain(AT_FIRST), gradtx.chain(*links)),
        lambda *links: gradtx.lookahead(gradtx.chain(AT_FIRST, *links), 2, 1.0),
    ],
)
def test_a_conditional_freeze_holds_against_later_decay_and_momentum(arrange):
    tx = arrange(gradtx.add_decayed_weights(0.5), gradtx.sgd(0.1, momentum=0.9))
    assert_close([u["a"] for u in outputs(tx, [TWO] * 4, TWO)], [0.0, 0.0, 0.0, -0.15])


@pytest.mark.parametrize("reset_state", [False, True])
def test_a_freeze_in_sams_adversary_holds_only_the_adversary(reset_state):
    adversary = gradtx.chain(gradtx.freeze("a"), gradtx.sgd(0.5, 0.9))
    tx = gradtx.sam(gradtx.sgd(0.1), adversary, reset_state=reset_state)
    assert_close(train(tx, TWO, [TWO])[0], {"a": 1.0, "b": 1.5})
    assert_close(train(tx, TWO, [TWO] * 2)[0], {"a": 0.9, "b": 0.9})
    assert not gradtx.summary(tx, TWO)["a"].frozen


def test_a_leaf_that_sam_holds_on_some_steps_comes_back_from_its_climb():
    tx = gradtx.sam(gradtx.chain(AT_FIRST, gradtx.sgd(0.1)), gradtx.sgd(0.5))
    assert_close(train(tx, TWO, [TWO] * 4)[0], {"a": 1.0, "b": 0.8})
