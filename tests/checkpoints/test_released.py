"""Optimizer state that a release has saved loads whole in every later one."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import gradtx
from tests.checkpoints import released
from tests.checkpoints.record import record_new
from tests.contract import catalogue
from tests.support import assert_close, draw, draws, train, update

RECORDS = released.read()
QUICK = {"adamw", "MultiSteps", "add_noise", "muon", "torch.sgd", *released.EXTRA_CASES}
# The maths of these was wrong when their states were saved. CHANGELOG.md says how.
CORRECTED = {"adan", "scale_by_adan", "rprop", "scale_by_rprop", "scale_by_lbfgs"}


def types(tree):
    """`None` and empty dicts count too, since Flax refuses a checkpoint that lacks their keys."""
    return jax.tree.map(lambda x: (x.dtype.name, x.shape), tree)


def test_every_case_and_so_every_kind_of_stateful_link_has_a_saved_state():
    missing = sorted(released.CASES.keys() - RECORDS.keys())
    assert not missing, "Run `python -m tests.checkpoints.record`."


@pytest.mark.parametrize("case", RECORDS)
def test_a_saved_state_has_the_structure_and_types_of_a_new_one(case):
    (tx, _), saved = released.CASES[case], RECORDS[case]
    new = jax.eval_shape(tx.init, saved["params"])
    assert types(saved["state"]) == types(serialization.to_state_dict(new))


def load(case):
    (tx, _), saved = released.CASES[case], RECORDS[case]
    state = serialization.from_state_dict(jax.eval_shape(tx.init, saved["params"]), saved["state"])
    return tx, saved, state


def assert_same_numbers(now, then):
    # Other processors and versions of XLA round otherwise.
    assert_close(now, then, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "case", [catalogue.case(c, c, quick=c in QUICK) for c in RECORDS if c not in CORRECTED]
)
def test_a_saved_state_goes_on_as_it_did(case):
    tx, saved, state = load(case)
    now = released.go_on(tx, saved["params"], state, saved["gradients"])
    assert types(now) == types(saved["next"])
    then = saved["next"]
    if case in ("soap", "scale_by_soap"):
        # 0.1.0 did not sort the bases, so the runs part at the next refresh.
        now, then = now["updates"][0], then["updates"][0]
    assert_same_numbers(now, then)


@pytest.mark.parametrize(
    "case", [catalogue.case(c, c, quick=c in {"adan", "rprop", *QUICK}) for c in sorted(CORRECTED)]
)
def test_a_state_that_was_saved_under_wrong_maths_goes_on_downhill(case):
    tx, saved, state = load(case)
    now = released.go_on(tx, saved["params"], state, saved["gradients"])
    assert types(now) == types(saved["next"])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(now))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_same_numbers(now, saved["next"])

    # On ‖p‖²/2 the params are their own gradient. A bare rule still needs a rate and a sign.
    rate, params = -0.1 if case.startswith("scale_by") else 1.0, saved["params"]
    for _ in range(40):
        step, state = update(tx, params, state, params)
        params = gradtx.tree.add_scale(params, rate, step)
    assert gradtx.tree.norm(params) < 0.8 * gradtx.tree.norm(saved["params"])


def test_the_name_that_pickles_hold_still_finds_the_class():
    assert pickle.loads(b"cgradtx.core.state\nState\n.") is gradtx.State
    assert gradtx.State._fields == ("count", "links", "unrounded")


def test_recording_keeps_every_bit_and_leaves_old_records_alone(tmp_path):
    file, tx = tmp_path / "states.jsonl", gradtx.adamw(0.01)
    record_new({"old": (tx, jnp.bfloat16)}, file)
    before = file.read_text()
    record_new({"old": (gradtx.sgd(0.1), np.float32), "new": (gradtx.sgd(0.1), np.float32)}, file)
    assert file.read_text().startswith(before)

    records = released.read(file)
    assert list(records) == ["old", "new"]
    params, state = train(tx, draw(0, jnp.bfloat16), draws(3, jnp.bfloat16))
    chex.assert_trees_all_equal(records["old"]["params"], params)
    chex.assert_trees_all_equal(records["old"]["state"], serialization.to_state_dict(state))
