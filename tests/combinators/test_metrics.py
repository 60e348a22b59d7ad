import jax
import numpy as np
import pytest

import gradtx
from tests.support import assert_close, draw, draws, train

PARAMS, SCHEDULE = draw(0), gradtx.linear_schedule(0.4, 0.0, 4)


def norm(tree):
    return np.linalg.norm(np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]))


def test_every_number_and_no_change_to_the_step():
    factors = gradtx.scale(gradtx.by_path({"b": 0.5}, default=1.0))
    inner = gradtx.chain(gradtx.clip_by_global_norm(0.3), gradtx.adam(SCHEDULE), factors)
    inner = gradtx.dynamic_loss_scale(gradtx.skip_spikes(inner), 4.0)
    tx = gradtx.with_metrics(inner, {"b": "biases", "w": "weights"})
    *early, grads = draw(1), jax.tree.map(lambda g: g * np.nan, draw(2)), draw(3)
    params, state = train(tx, PARAMS, early)
    updates, state = tx.update(grads, state, params)
    assert_close(updates, inner.update(grads, train(inner, PARAMS, early)[1], params)[0])

    expected = {"clip_factor": 0.3 / (norm(grads) / 2), "skipped_steps": 1, "loss_scale": 2}
    for suffix, names, rate in ("", "bw", 0.3), ("/biases", "b", 0.15), ("/weights", "w", 0.3):
        g, u, p = (norm([tree[k] for k in names]) for tree in (grads, updates, params))
        own = {"grad_norm": g / 2, "update_norm": u, "param_norm": p, "update_ratio": u / p}
        expected |= {name + suffix: x for name, x in (own | {"learning_rate": rate}).items()}
    logs = gradtx.metrics(state)
    assert_close(logs, expected)
    assert {type(x) for x in logs.values()} == {int, float}


@pytest.mark.parametrize(
    ("tx", "rate"),
    [
        (gradtx.MultiSteps(gradtx.with_metrics(gradtx.sgd(SCHEDULE)), 2), 0.3),
        (gradtx.with_metrics(gradtx.MultiSteps(gradtx.sgd(SCHEDULE), 2)), 0.3),
        (gradtx.with_metrics(gradtx.inject_hyperparams(gradtx.sgd)(SCHEDULE)), 0.1),
        (gradtx.with_metrics(gradtx.chain(gradtx.freeze("b"), gradtx.adafactor(SCHEDULE))), 0.1),
        (gradtx.with_metrics(gradtx.scale_by_adam()), None),
    ],
)
def test_the_learning_rate_is_that_of_the_last_update(tx, rate):
    logs = gradtx.metrics(train(tx, PARAMS, draws(4))[1])
    assert logs.get("learning_rate") == pytest.approx(rate)


def test_under_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, gradtx.with_metrics(gradtx.sgd(0.5)), wrt=nnx.Param)
    grads = jax.tree.map(np.ones_like, nnx.state(model))
    nnx.jit(lambda optimizer, model: optimizer.update(model, grads))(optimizer, model)
    assert gradtx.metrics(optimizer.opt_state)["update_norm"] == 1.5


def test_a_state_without_metrics_is_named():
    with pytest.raises(ValueError, match="Wrap the optimizer in with_metrics"):
        gradtx.metrics(gradtx.adam(0.1).init(PARAMS))
