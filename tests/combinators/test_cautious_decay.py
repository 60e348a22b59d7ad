import numpy as np
import optax
import pytest

import gradtx
from tests.support import assert_close, draw, draws, outputs

PARAMS, GRADIENTS = draw(0), draws(3)


@pytest.mark.parametrize(
    "build",
    [
        lambda decay: gradtx.adamw(0.1, weight_decay=decay),
        lambda decay: gradtx.muon(0.1, weight_decay=decay, adam_weight_decay=decay),
        lambda decay: gradtx.chain(optax.adam(0.1), gradtx.add_decayed_weights(-0.1 * decay)),
    ],
    ids=["adamw", "muon", "after a step"],
)
def test_an_element_decays_only_where_its_step_points_towards_zero(build):
    """Chen et al., 2025, algorithm 1."""
    steps = outputs(build(0.0), GRADIENTS, PARAMS)
    expected = [{k: u[k] - 0.05 * p * (u[k] * p <= 0) for k, p in PARAMS.items()} for u in steps]
    assert 0 < np.mean([u["w"] * PARAMS["w"] <= 0 for u in steps]) < 1
    tx = gradtx.cautious_weight_decay(build(0.5))
    assert_close(outputs(tx, GRADIENTS, PARAMS), expected, 1e-5, 1e-7)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (gradtx.adam(0.1), "no weight decay"),
        (gradtx.dialects.libtorch.adam(0.1, weight_decay=0.1), "not added to a finished direction"),
        (gradtx.prodigy(weight_decay=0.1), "not added to a finished direction"),
        (gradtx.inject_hyperparams(gradtx.adamw)(0.1), "in its factory"),
    ],
)
def test_a_decay_that_it_cannot_change_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        gradtx.cautious_weight_decay(tx)
