import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from tests.support import assert_close, train

PARAMS = {"a": 0.0, "b": 0.0}
GRADIENTS = [{"a": -1.0, "b": -4.0}, {"a": -3.0, "b": None}]


def sizes(tree):
    return jax.tree.map(jnp.abs, tree)


def sizes_by_name(tree):
    return {name: abs(x) for name, x in tree.items() if x is not None}


@pytest.mark.parametrize(
    "wrap",
    [lambda tx: tx, lambda tx: gradtx.MultiSteps(tx, 1), lambda tx: gradtx.apply_if_finite(tx, 1)],
    ids=["alone", "MultiSteps", "apply_if_finite"],
)
def test_a_leaf_without_a_gradient_keeps_its_last_measurement(wrap):
    measures = {
        "each": sizes,
        "named": sizes_by_name,
        "all": gradtx.global_norm,
        "mean": gradtx.measure_with_ema(sizes, 0.5, debias=False),
        "named mean": gradtx.measure_with_ema(sizes_by_name, 0.5, debias=False),
        "theirs": optax.trace(1.0),
    }
    tx = wrap(gradtx.chain(gradtx.monitor(measures), gradtx.snapshot("each", sizes)))
    _, state = train(tx, PARAMS, GRADIENTS)
    latest = {"a": 3.0, "b": 4.0}
    expected = {"each": latest, "named": latest, "all": 3.0, "mean": {"a": 1.75, "b": 2.0}}
    expected |= {"named mean": expected["mean"], "theirs": {"a": -4.0, "b": -4.0}}
    assert_close(state.measurements, expected)
    assert_close(state.measurement, {"each": latest})
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(PARAMS))


def test_so_does_the_info_of_a_skip_function():
    def never(grads, *_):
        return jnp.asarray(False), sizes(grads)

    tx = gradtx.MultiSteps(gradtx.sgd(0.1), 2, should_skip_update_fn=never)
    _, state = train(gradtx.apply_if_finite(tx, 1), PARAMS, GRADIENTS)
    assert_close(state.skip_state, {"a": 3.0, "b": 4.0})


@pytest.mark.parametrize("join", [list, jnp.stack])
def test_a_measure_whose_places_would_shift_is_refused(join):
    tx = gradtx.MultiSteps(gradtx.monitor({"row": lambda g: join(jax.tree.leaves(g))}), 1)
    with pytest.raises(ValueError, match=r"params\['b'\] has no gradient, .* measure 'row'"):
        train(tx, PARAMS, GRADIENTS[1:])


def test_measures_need_names():
    with pytest.raises(ValueError, match="monitor: measures must be a dict"):
        gradtx.monitor(gradtx.global_norm)
