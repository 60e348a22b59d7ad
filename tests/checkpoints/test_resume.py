"""A restored state goes on bit for bit, in the same optimizer or in one with more links."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import gradtx
from tests.checkpoints.released import CASES, EXTRA_CASES
from tests.checkpoints.stores import STORES, every_store
from tests.contract import catalogue
from tests.support import assert_close, draw, draws, step, train

QUICK = {"add_noise", "muon", "bfloat16 params", "complex params", "frozen and partitioned"}
# test_released.py loads the aliases' states too.
RESUMED = sorted({*catalogue.REPRESENTATIVES, *EXTRA_CASES, *QUICK})
ADAM = gradtx.adam(0.1)


def assert_identical(actual, expected):
    """Containers may differ: Orbax without a target gives dicts for NamedTuples."""
    chex.assert_trees_all_equal(*map(serialization.to_state_dict, (actual, expected)), strict=True)


@pytest.mark.parametrize("case", [catalogue.case(c, c, quick=c in QUICK) for c in RESUMED])
def test_every_transformation_resumes_through_every_store(case, tmp_path):
    tx, dtype = CASES[case]
    gradients = draws(5, dtype)
    params, state = train(tx, draw(0, dtype), gradients[:3])
    unbroken = train(tx, params, gradients[3:], state)
    for store in STORES:
        restored = store(state, tx.init(params), tmp_path)
        assert_identical(train(tx, params, gradients[3:], restored), unbroken)


@every_store
def test_a_saved_state_resumes_the_run(store, tmp_path):
    inner = gradtx.chain(gradtx.freeze("2"), optax.clip(9.0), gradtx.dialects.torch.adamw(0.1))
    tx = gradtx.MultiSteps(gradtx.apply_if_finite(inner, 3), 2)

    def tree(seed):
        return (draw(seed)["w"], draw(seed)["b"].astype(jnp.bfloat16), np.float32(seed))

    params, state = train(tx, tree(0), map(tree, range(3)))
    restored = store(state, tx.init(params), tmp_path)
    assert_identical(step(tx, params, restored, tree(5)), step(tx, params, state, tree(5)))


# Each addition is too weak to act, so that the step must be the one that Adam alone would take.
@every_store
@pytest.mark.parametrize(
    "changed",
    [
        gradtx.chain(gradtx.chain(ADAM)),
        gradtx.chain(gradtx.clip_by_global_norm(1e3), ADAM),
        gradtx.chain(optax.clip(1e3), ADAM),
        gradtx.chain(gradtx.add_decayed_weights(1e-12, "w"), ADAM),
        gradtx.adamw(gradtx.constant_schedule(0.1), weight_decay=1e-12),
    ],
    ids=["a chain", "clipping", "optax's clipping", "weight decay", "adamw with a schedule"],
)
def test_links_without_state_keep_a_checkpoint_valid(changed, store, tmp_path):
    params, state = train(ADAM, draw(0), draws(3))
    restored = store(state, changed.init(params), tmp_path)
    assert_close(step(changed, params, restored, draw(9)), step(ADAM, params, state, draw(9)))
