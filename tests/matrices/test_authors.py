"""Muon, SOAP, Shampoo and GaLore against their authors' code, or their papers in NumPy.

record_authors.py writes authors.json. Its matrices are torch's, with the outputs first.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import gradtx
from tests.support import assert_close, jitted, outputs, train

pytestmark = pytest.mark.usefixtures("x64")

RECORD = json.loads(Path(__file__).with_name("authors.json").read_text("utf-8"))
GRADS = {name: np.array(x) for name, x in RECORD["grads"].items()}


def cases(*systems):
    chosen = [case for case in RECORD["cases"] if case["system"] in systems]
    marks = [[pytest.mark.exhaustive] * (n > 0) for n in range(len(chosen))]
    params = [pytest.param(c, id=c["system"], marks=m) for c, m in zip(chosen, marks, strict=True)]
    return pytest.mark.parametrize("case", params)


def weights(arrays):
    return {name: {"weight": np.array(x)} for name, x in arrays.items()}


def assert_ends_as_recorded(tx, case, count=0):
    start = weights(RECORD["start"])
    gradients = [
        weights(dict(zip(GRADS, g, strict=True))) for g in zip(*GRADS.values(), strict=True)
    ]
    state = jax.jit(tx.init)(start)._replace(count=np.int32(count))
    assert_close(train(jitted(tx), start, gradients, state)[0], weights(case["end"]), 0, 1e-8)


@cases("muon-optimizer", "torch.optim.Muon")
def test_muon(case):
    given = case["options"]
    tx = gradtx.muon(
        given["lr"],
        given.get("ns_coefficients", "standard"),
        given.get("ns_steps", 5),
        given["momentum"],
        given.get("eps", 1e-7),
        given["weight_decay"],
        nesterov=given.get("nesterov", True),
        consistent_rms=0.2 if "adjust_lr_fn" in given else None,
    )
    # As in optax, Nesterov's two terms get bias corrections, which the authors' lack. Late in a run
    # those are 1.
    assert_ends_as_recorded(tx, case, count=10_000 * given.get("nesterov", True))


@cases("galore-torch")
def test_galore(case):
    given = case["options"]
    adam = gradtx.scale_by_adam(*given["betas"], given["eps"])
    tx = gradtx.galore(given["lr"], given["rank"], given["update_proj_gap"], given["scale"], adam)
    assert_ends_as_recorded(tx, case)


@cases("emerging-optimizers")
def test_soap(case):
    given = case["options"]
    numbers = given["lr"], *given["betas"], given["eps"], given["weight_decay"]
    assert_ends_as_recorded(
        gradtx.soap(*numbers, relative_eps=0, update_every=given["every"]), case
    )


# Ahn et al., "Dion", 2025.
DION = [(4.0848, -6.8946, 2.927), (3.9505, -6.3029, 2.6377), (3.7418, -5.5913, 2.3037)]
DION += [(2.8769, -3.1427, 1.2046), (2.8366, -3.0525, 1.2012)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("preconditioning", ["frobenius", "spectral", "schatten", "aol"])
def test_muons_options_act_on_the_singular_values(preconditioning):
    g = GRADS["wide"][0]
    values = np.linalg.svdvals(g)
    bounds = {
        "frobenius": np.linalg.norm(values),
        "spectral": values[0],
        "schatten": np.linalg.norm(values, 4),
        "aol": np.sqrt(abs(g @ g.T).sum(1, keepdims=True)),
    }
    left, values, right = np.linalg.svd(g / bounds[preconditioning], full_matrices=False)
    for a, b, c in DION:
        values = a * values + b * values**3 + c * values**5
    step = left * values @ right
    options = {"nesterov": False, "adaptive": True, "preconditioning": preconditioning}
    tx = gradtx.scale_by_muon("dion", eps=0, **options)
    assert_close(outputs(jitted(tx), [g]), [np.sum(g * step) * step], 0, 1e-8)


def inverse_fourth_root(matrix, eps, relative_eps):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * (values + eps + relative_eps * values.sum()) ** -0.25 @ vectors.T


def shampoo_directions(gradients, b2, eps, relative_eps, every):
    """Gupta et al., 2018, algorithm 1, with the averages and the stale roots of Anil et al., 2020.

    A block starts with its first gradient that is not 0.
    """
    roots = None
    for t, g in enumerate(gradients):
        weights = (
            np.ones(t + 1)
            if b2 is None
            else b2 ** np.arange(t, -1, -1) * (1 - b2) / (1 - b2 ** (t + 1))
        )
        seen = gradients[: t + 1]
        if seen.any() and (roots is None or t % every == 0):
            sides = (np.einsum(x, weights, seen, seen) for x in ("t,tik,tjk->ij", "t,tki,tkj->ij"))
            roots = [inverse_fourth_root(side, eps, relative_eps) for side in sides]
        yield g if roots is None else roots[0] @ g @ roots[1]


@pytest.mark.parametrize(
    ("b2", "eps", "relative_eps", "every"),
    [(0.999, 1e-16, 1e-6, 3), pytest.param(None, 1e-3, 0, 1, marks=pytest.mark.exhaustive)],
)
def test_shampoo_with_blocks_grafting_momentum_and_decay(b2, eps, relative_eps, every):
    gradients, param = GRADS["tall"].copy(), np.array(RECORD["start"]["tall"])
    gradients[:1, 3:] = gradients[4:6, :3] = 0
    halves = np.split(gradients, [3], axis=1)
    directions = zip(
        *(shampoo_directions(x, b2, eps, relative_eps, every) for x in halves), strict=True
    )
    expected, mean, squares = [], 0, 0
    for t, (g, direction) in enumerate(zip(gradients, map(np.vstack, directions), strict=True), 1):
        squares = 0.999 * squares + 0.001 * g**2
        length = np.linalg.norm(g / (np.sqrt(squares / (1 - 0.999**t)) + 1e-8))
        mean = 0.9 * mean + 0.1 * direction * length / np.linalg.norm(direction)
        expected.append(-0.5 * (mean / (1 - 0.9**t) + 0.2 * param))
    options = {"relative_eps": relative_eps, "update_every": every, "block_size": 3}
    tx = gradtx.shampoo(0.5, 0.9, b2, eps, 0.2, **options)
    assert_close(outputs(jitted(tx), list(gradients), param), expected, 0, 1e-8)


@pytest.mark.exhaustive
def test_soaps_blocks_are_apart_and_an_idle_one_stays_finite():
    gradients = GRADS["tall"].copy()
    gradients[:4, 3:] = 0
    tx = jitted(gradtx.soap(0.5, update_every=3, block_size=3))
    halves = [outputs(tx, list(x)) for x in np.split(gradients, [3], axis=1)]
    assert_close(outputs(tx, list(gradients)), list(np.concatenate(halves, axis=1)), 0, 1e-8)
