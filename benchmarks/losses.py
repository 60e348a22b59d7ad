"""Each loss's mean and its gradient under `jit`, and the time to import the library."""

import statistics
import subprocess
import sys

import jax
import numpy as np
import optax

import gradtx
from benchmarks.timing import Table, race

# The kinds of each loss's arguments. The first is the model's output.
LOSSES = {
    "softmax_cross_entropy_with_integer_labels": ("real", "classes"),
    "softmax_cross_entropy": ("real", "probabilities"),
    "safe_softmax_cross_entropy": ("real", "probabilities"),
    "poly_loss_cross_entropy": ("real", "probabilities"),
    "ranking_softmax_loss": ("real", "probabilities"),
    "multiclass_hinge_loss": ("real", "classes"),
    "multiclass_perceptron_loss": ("real", "classes"),
    "multiclass_sparsemax_loss": ("real", "classes"),
    "sigmoid_binary_cross_entropy": ("real", "bits"),
    "sigmoid_focal_loss": ("real", "bits"),
    "hinge_loss": ("real", "bits"),
    "perceptron_loss": ("real", "bits"),
    "sparsemax_loss": ("real", "bits"),
    "squared_error": ("real", "real"),
    "l2_loss": ("real", "real"),
    "huber_loss": ("real", "real"),
    "log_cosh": ("real", "real"),
    "kl_divergence": ("real", "probabilities"),
    "kl_divergence_with_log_targets": ("real", "real"),
    "generalized_kl_divergence": ("real", "probabilities"),
    "cosine_similarity": ("real", "real"),
    "triplet_margin_loss": ("real", "real", "real"),
    "ntxent": ("real", "groups"),
    "dice_loss": ("images", "masks"),
    "ctc_loss": ("frames", "frame paddings", "words", "word paddings"),
}


def arguments(name, rows=1024, columns=2048):
    rng, batch, frames = np.random.default_rng(0), 16, rows // 4
    make = {
        "real": lambda: rng.standard_normal((rows, columns)),
        "probabilities": lambda: rng.dirichlet(np.ones(columns), rows),
        "bits": lambda: rng.random((rows, columns)).round(),
        "classes": lambda: rng.integers(0, columns, rows),
        "groups": lambda: np.arange(rows) // 2,
        "images": lambda: rng.standard_normal((batch, rows // 8, columns // 16, 8)),
        "masks": lambda: np.eye(8)[rng.integers(0, 8, (batch, rows // 8, columns // 16))],
        "frames": lambda: rng.standard_normal((batch, frames, columns // 4)),
        "frame paddings": lambda: np.zeros((batch, frames)),
        "words": lambda: rng.integers(1, columns // 4, (batch, frames // 4)),
        "word paddings": lambda: np.zeros((batch, frames // 4)),
    }
    return [jax.numpy.asarray(make[kind]()) for kind in LOSSES[name]]


def mean_loss(lib, name, with_gradient=True):
    def mean(*inputs):
        return getattr(lib.losses, name)(*inputs).mean()

    return jax.jit(jax.value_and_grad(mean) if with_gradient else mean)


def _times(name, inputs, with_gradient, rounds):
    calls = {lib: mean_loss(lib, name, with_gradient) for lib in (gradtx, optax)}
    results = [jax.tree.leaves(call(*inputs)) for call in calls.values()]
    for ours, theirs in zip(*results, strict=True):
        if not np.linalg.norm(ours - theirs) <= 1e-2 * np.linalg.norm(theirs):
            raise SystemExit(f"{name}: the libraries disagree.")
    turns = {lib: lambda f=f: jax.block_until_ready(f(*inputs)) for lib, f in calls.items()}
    return race(turns, rounds)


def run(rounds, only=None):
    table = Table(
        "Losses", "Loss", "gradtx ms", "optax ms", "optax ÷ gradtx", "without the gradient"
    )
    ratios = []
    for name in only or LOSSES:
        inputs = arguments(name)
        both, value = (_times(name, inputs, gradient, rounds) for gradient in (True, False))
        ratios.append([ms[optax] / ms[gradtx] for ms in (both, value)])
        table.row(f"`{name}`", *(f"{x:.2f}" for x in (*both.values(), *ratios[-1])))
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    table.row("Geometric mean", "", "", *(f"{x:.2f}" for x in means))


def run_import(rounds):
    """Each import is in a new process, after JAX's own."""
    script = "import time, jax; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    times = {"gradtx": [], "optax": []}
    for _ in range(rounds + 1):
        for name, seen in times.items():
            seen.append(float(subprocess.check_output([sys.executable, "-c", script.format(name)])))
    medians = [f"{1e3 * statistics.median(seen[1:]):.0f}" for seen in times.values()]
    Table("Importing", "gradtx ms", "optax ms").row(*medians)
