"""Runs that real torch began, continued in gradtx."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx.dialects import torch as dialect
from tests.interop.record_torch import (
    BEFORE,
    EPOCH,
    LOSSES,
    OPTIMIZERS,
    SHAPES,
    STEPS,
    recorded,
    values,
)
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("x64")

RUNS, ORDER = recorded(), list(SHAPES)
DECAYING = dialect.lr_scheduler.exponential_lr(0.1, 0.7)
ADAM = gradtx.adam(0.1)
slow = pytest.mark.exhaustive


def same_optimizer(name, **changes):
    kind, options = OPTIMIZERS[name]
    return getattr(dialect, kind.lower())(**options | changes)


def imported(tx, run, **options):
    saved = RUNS[run]
    options = {"order": ORDER, "scheduler": saved["scheduler"]} | options
    return gradtx.from_torch(tx, saved["state_dict"], saved["params"], **options)


def assert_continues(tx, run, **options):
    params, state = RUNS[run]["params"], imported(tx, run, **options)
    for step in range(BEFORE + 1, STEPS + 1):
        extra = {"value": LOSSES[step - 1]} if "plateau" in run else {}
        updates, state = tx.update(values(run, step), state, params, **extra)
        params = gradtx.apply_updates(params, updates)
    # torch keeps NAdam's product and ASGD's rate in float32.
    assert_close(params, RUNS[run]["end"], 0, 1e-6)
    return state


def adam_state(*moments, **group):
    """A `state_dict` of Adam after three steps, with these first moments."""
    state = {n: {"step": 3, "exp_avg": x, "exp_avg_sq": x * x} for n, x in enumerate(moments)}
    return {"state": state, "param_groups": [{"params": list(state), "betas": (0.9, 0.99)} | group]}


def numbered(*shapes):
    return [
        n + np.arange(np.prod(shape), dtype=float).reshape(shape) for n, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_with_complex_late_and_skipped_params(name):
    state = assert_continues(same_optimizer(name), f"{name} uneven")
    if name == "asgd":
        assert_close(state.ax, RUNS["asgd uneven"]["ax"], 0, 1e-6)


@pytest.mark.parametrize(
    ("run", "tx"),
    [
        ("adamw", gradtx.adamw(0.1, 0.7, 0.8, weight_decay=0.1)),
        ("momentum", gradtx.sgd(0.1, 0.8)),
        (
            "adam uneven",
            gradtx.count_per_leaf(gradtx.split_real_and_imaginary(gradtx.adam(0.1, 0.7, 0.8))),
        ),
        ("rprop uneven", gradtx.count_per_leaf(gradtx.split_real_and_imaginary(gradtx.rprop(0.1)))),
        pytest.param("adadelta", gradtx.adadelta(1.0, 0.7, 0.01), marks=slow),
        pytest.param("adamax", gradtx.adamax(0.1, 0.7, 0.8), marks=slow),
        pytest.param("radam", gradtx.radam(0.1, 0.7, 0.8), marks=slow),
        pytest.param("rmsprop", gradtx.rmsprop(0.01, 0.7, eps_in_sqrt=False), marks=slow),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_top_level_optimizers_whose_state_means_the_same(run, tx):
    assert_continues(tx, run)


def test_groups_and_names_come_from_the_state_dict():
    tx = same_optimizer("adam", lr={"out": 0.1, "mid": 0.1, "in": 0.3})
    assert_continues(tx, "adam groups", order=None)


def test_sgd_takes_its_count_from_the_scheduler_or_the_user():
    tx = dialect.sgd(DECAYING)
    assert_continues(tx, "sgd decaying", order=None)
    assert_continues(tx, "sgd decaying", scheduler=None, count=BEFORE)
    chained = {"_schedulers": [RUNS["sgd decaying"]["scheduler"]]}
    assert imported(tx, "sgd decaying", scheduler=chained).count == BEFORE


def test_a_schedule_reads_adams_step_where_there_is_no_scheduler():
    assert_continues(same_optimizer("adam", lr=DECAYING), "adam decaying", scheduler=None)


def test_a_scheduler_that_steps_once_an_epoch():
    tx = same_optimizer("adam", lr=dialect.lr_scheduler.per_epoch(DECAYING, EPOCH))
    assert_continues(tx, "adam epochs")


def test_a_scheduler_that_is_ahead_after_skipped_steps_sets_only_the_count():
    state = imported(same_optimizer("adam"), "adam decaying", scheduler={"last_epoch": 9})
    assert (state.count, state.steps.tolist()) == (9, [BEFORE] * 3)


def test_a_plateau_scheduler_keeps_its_cuts_and_its_patience():
    plateau = dialect.lr_scheduler.reduce_lr_on_plateau(0.5, 1)
    state = assert_continues(gradtx.chain(same_optimizer("adam"), plateau), "adam plateau")
    assert state.scale == 0.25


@slow
def test_wrappers_for_the_training_loop_start_between_updates():
    inner = gradtx.adam(DECAYING, 0.7, 0.8)
    assert_continues(gradtx.MultiSteps(gradtx.apply_if_finite(inner, 2), 1), "adam decaying")


A, B = numbered((2,), (2,))
NAMED = adam_state(A, B, param_names=["z.weight", "a.bias"])
PAIR = {"z": {"weight": A}, "a": {"bias": B}}


@pytest.mark.parametrize(
    ("state_dict", "moments", "order"),
    [
        (NAMED, PAIR, None),
        (NAMED, {"params": {"z": {"scale": A}, "a": {"bias": B}}}, None),
        (NAMED, {"x": B, "y": A}, {"x": "a.bias", "y": "z.weight"}),
        (NAMED, [B, A], ["a.bias", "z.weight"]),
        (adam_state(A, B), PAIR, ["z/weight", "a.bias"]),
        (adam_state(A, B), {"x": B, "y": A}, {"x": 1, "y": 0}),
        (adam_state(A, B), [A, (B,)], None),
        (adam_state(A, np.ones(3)), {"x": np.ones(3), "y": A}, None),
        (
            {"state": dict(zip("yx", adam_state(A, B)["state"].values(), strict=True))}
            | {"param_groups": [{"params": ["y", "x"], "betas": ()}]},
            {"x": B, "y": A},
            None,
        ),
    ],
)
def test_each_way_of_pairing_the_params(state_dict, moments, order):
    params = jax.tree.map(np.zeros_like, moments)
    assert_close(gradtx.from_torch(ADAM, state_dict, params, order=order).mu, moments)


def test_kernels_are_transposed_permuted_or_reshaped():
    dense, conv, heads = theirs = numbered((2, 2), (4, 3, 2, 1), (4, 3))
    state_dict = adam_state(*theirs, param_names=["dense.weight", "conv.weight", "heads.weight"])

    def check(transpose, **kernels):
        expected = {name: {"kernel": x} for name, x in kernels.items()}
        state = gradtx.from_torch(ADAM, state_dict, expected, transpose=transpose)
        assert_close((state.mu, state.nu), (expected, jax.tree.map(np.square, expected)))

    check("kernel", dense=dense.T, conv=np.einsum("oihw->hwio", conv), heads=heads.T)
    check(False, dense=dense, conv=conv, heads=heads)
    changes = {"conv": (2, 3, 0, 1), "heads": lambda w: w.T.reshape(3, 2, 2)}
    split = heads.T.reshape(3, 2, 2)
    check(
        gradtx.by_path(changes, True),
        dense=dense.T,
        conv=np.einsum("oihw->hwoi", conv),
        heads=split,
    )


def test_a_frozen_leaf_needs_no_parameter_in_torch():
    tx = gradtx.chain(gradtx.freeze("buffer"), ADAM)
    state = gradtx.from_torch(tx, adam_state(A), {"buffer": B, "w": B}, order=["w"])
    assert_close(state.mu, {"buffer": None, "w": A})


def test_16_bit_moments_are_widened_and_nothing_is_shared():
    params, moment = [jnp.ones(2, jnp.bfloat16), jnp.ones(64, float)], np.ones(64)
    state = gradtx.from_torch(ADAM, adam_state(B.astype(jnp.bfloat16), moment), params)
    moment[:] = 5
    assert [x.dtype for x in state.mu] == [jnp.float32, jnp.float64]
    assert_close(state.mu, [B, np.ones(64)])
    assert_close(state.unrounded["bfloat16"], [np.ones(2), None])


TWO_GROUPS = adam_state(A, B) | {"param_groups": [{"params": [0, 1]}, {"params": [2]}]}
SQUARE = np.ones((2, 2))


@pytest.mark.parametrize(
    ("state_dict", "params", "options", "message"),
    [
        (adam_state(A, B), PAIR, {}, r"fits params\['a'\]\['bias'\] or params\['z'\].*order="),
        (
            adam_state(*numbered((2, 3), (3, 2))),
            dict(zip("ab", numbered((3, 2), (2, 3)), strict=True)),
            {},
            "order=",
        ),
        (
            TWO_GROUPS,
            [A, A, A],
            {},
            "order=",
        ),
        (adam_state(A, B), PAIR, {"order": ["z.weight"]}, "1 names, but torch has 2"),
        (adam_state(A, B), PAIR, {"order": ["z.weight", "a.bais"]}, "no leaf is named 'a.bais'"),
        (adam_state(A, B), PAIR, {"order": ["z.weight", "z.weight"]}, "paired twice"),
        (adam_state(A, B), [A, B], {"order": [0, 0]}, "parameter 0 is paired twice"),
        (adam_state(A, B), [A, B], {"order": [0, 2]}, "no such parameter"),
        (adam_state(A, B), [A, B], {"order": [0, None]}, "parameter 1 has state, but no leaf"),
        (adam_state(A), {"a": A, "b": SQUARE}, {}, r"params\['b'\].*freeze it"),
        (adam_state(A), [np.ones(3)], {}, r"has shape \(3,\), but the state .* \(2,\)"),
        (adam_state(SQUARE), {"kernel": SQUARE}, {}, "looks like a Flax kernel"),
        (
            adam_state(SQUARE),
            [SQUARE],
            {"transpose": gradtx.by_path({"0": (0,)})},
            "transpose fails",
        ),
        (adam_state(A, params=[]), [A], {}, "no parameter group lists"),
        ({"weight": A}, [A], {}, r"optimizer's state_dict.*\['weight'\]"),
        ({"model": A, "optim": adam_state(A)}, [A], {}, r"Pass state_dict\['optim'\] alone"),
        (adam_state(A), [A], {"count": -1}, "count must be a whole number"),
        (adam_state(A), [A], {"scheduler": {}}, "last_epoch"),
    ],
)
def test_params_that_cannot_be_paired_are_refused(state_dict, params, options, message):
    with pytest.raises(ValueError, match=f"from_torch: .*{message}"):
        gradtx.from_torch(ADAM, state_dict, params, **options)


PLATEAU = dialect.lr_scheduler.reduce_lr_on_plateau()
BY_EPOCH = dialect.lr_scheduler.per_epoch(DECAYING, 2)


@pytest.mark.parametrize(
    ("tx", "run", "options", "message"),
    [
        (dialect.adam(), "sgd uneven", {}, "continues torch's Adam"),
        (dialect.adam(), "radam uneven", {}, "continues torch's Adam"),
        (dialect.radam(), "adam uneven", {}, "continues torch's RAdam"),
        (dialect.adamax(), "adamw", {}, r"needs \['exp_inf'\]"),
        (dialect.adam(), "amsgrad uneven", {}, r"no place for \['max_exp_avg_sq'\]"),
        (dialect.adam(), "nadam uneven", {}, r"no place for \['mu_product'\]"),
        (dialect.sgd(), "momentum", {}, r"no place for \['momentum_buffer'\]"),
        (dialect.sgd(momentum=0.8), "sgd decaying", {}, "had none"),
        (gradtx.amsgrad(0.1), "adamw", {}, "largest corrected moment"),
        (gradtx.scale_by_rprop(0.1, delayed=True), "rprop uneven", {}, "one call later"),
        (
            gradtx.rmsprop(0.1, centered=True, momentum=0.5),
            "centered",
            {},
            "after the learning rate",
        ),
        (gradtx.rmsprop(0.1, bias_correction=True), "rmsprop", {}, "no bias correction"),
        (gradtx.lion(0.1), "adamw", {}, "nothing that scale_by_lion"),
        (ADAM, "adam uneven", {}, "is complex"),
        (gradtx.split_real_and_imaginary(ADAM), "adam uneven", {}, "0 steps.*count_per_leaf"),
        (dialect.sgd(DECAYING), "sgd decaying", {"scheduler": None}, "does not count its steps"),
        (dialect.sgd(DECAYING), "sgd decaying", {"count": 2}, "made 4 steps, but the optimizer 2"),
        (dialect.sgd(BY_EPOCH), "sgd decaying", {}, "place in the epoch is unknown"),
        (dialect.adam(DECAYING), "adam epochs", {}, "per_epoch"),
        (dialect.adam(BY_EPOCH), "adam epochs", {}, "at epoch 1, but 4 updates"),
        (ADAM, "adam plateau", {}, "no reduce_on_plateau"),
        (gradtx.chain(ADAM, PLATEAU), "adamw", {}, "needs scheduler="),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_state_that_would_not_continue_the_run_is_refused(tx, run, options, message):
    with pytest.raises(ValueError, match=f"from_torch: .*{message}"):
        imported(tx, run, **options)


@slow
@pytest.mark.parametrize("kind", ["bfloat16", "requires_grad", "sparse", "SparseAdam"])
def test_live_tensors(kind):
    torch = pytest.importorskip("torch")
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    table = torch.nn.Embedding(3, 2, sparse=kind in ("sparse", "SparseAdam"), dtype=dtype)
    build = {
        "SparseAdam": torch.optim.SparseAdam,
        "sparse": lambda p: torch.optim.SGD(p, momentum=0.9),
    }
    optimizer = build.get(kind, torch.optim.Adam)(list(table.named_parameters()))
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    state_dict = optimizer.state_dict()
    moment = state_dict["state"][0]["momentum_buffer" if kind == "sparse" else "exp_avg"]
    expected = moment.to_dense().float().numpy().copy()
    moment.requires_grad_(kind == "requires_grad")
    tx = dialect.sgd(momentum=0.9) if kind == "sparse" else dialect.adam()
    state = gradtx.from_torch(tx, state_dict, {"weight": jnp.zeros((3, 2))})
    assert expected.any()
    assert_close((state.trace if kind == "sparse" else state.mu)["weight"], expected)
    assert state.steps.tolist() == [1]
