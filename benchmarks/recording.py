"""The cost of `meta.record` and one query, in units of the same training with no derivative."""

import functools
import math
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks import bergson_peer
from benchmarks.models import language_model, mlp
from benchmarks.timing import Table, check_agreement, seconds

TX = gradtx.adam(1e-3, eps_root=1e-12)
DISTINCT_BATCHES = 50
MODELS = {
    "transformer": (language_model, [100]),
    "MLP, batches of 1,024": (lambda: mlp((32, 128, 128, 8), 1024), [100, 1000, 10_000]),
}


class _Clock:
    """Seconds less those that went to tracing and compiling."""

    def __init__(self):
        self.spans = []
        jax.monitoring.register_event_time_span_listener(self._note)

    def _note(self, event, start, stop, **_):
        if "/compile/" in event:
            self.spans.append((start, stop))

    def __call__(self, action):
        self.spans.clear()
        total, reached = seconds(lambda: jax.block_until_ready(action())), 0
        for start, stop in sorted(self.spans):  # They nest.
            total -= max(0, stop - max(start, reached))
            reached = max(reached, stop)
        return total


def _rows(model, steps, clock):
    data = jax.device_get(model.batches(DISTINCT_BATCHES))
    weights, start = jnp.ones(DISTINCT_BATCHES), (model.params, TX.init(model.params))
    size = sum(x.nbytes for x in jax.tree.leaves(start))

    def batch_fn(t):
        return t % DISTINCT_BATCHES, jax.tree.map(lambda x: x[t % DISTINCT_BATCHES], data)

    def step(carry, weights, batch):
        grads = jax.grad(lambda p: weights[batch[0]] * model.loss(p, batch[1]))(carry[0])
        return gradtx.apply_gradients(TX, grads, carry[1], carry[0])

    def train():
        carry, jitted = jax.tree.map(jnp.copy, start), jax.jit(step, donate_argnums=0)
        for t in range(steps):
            carry = jitted(carry, weights, batch_fn(t))
        return carry

    def query(carry):
        return model.loss(carry[0], batch_fn(0)[1])

    def row(**options):
        runs, options = [], options | {"steps": steps, "progress": False}
        record = functools.partial(gradtx.meta.record, step, start, weights, batch_fn, **options)
        training, recording = clock(train), clock(lambda: runs.append(record()))
        reversing = clock(lambda: slopes.append(runs[0].grad(query)[1]))
        np.testing.assert_array_equal(slopes[0], slopes[-1])
        return cells((training + clock(train)) / 2, recording, reversing)

    def cells(training, recording, reversing):
        shares = (f"{x / training:.1f}" for x in (recording, reversing, recording + reversing))
        return f"{1e3 * training / steps:.2f}", *shares, f"{recording + reversing:.1f}"

    few, slopes = 2 * math.ceil(math.log2(steps)), []
    yield "default", *row()
    yield f"{few} carries in memory", *row(memory_budget=few * size)
    if steps == 1000:
        with tempfile.TemporaryDirectory() as directory:
            yield "default, with a directory", *row(directory=directory)
        if bergson_peer.INSTALLED:
            *times, scores = bergson_peer.run(model.params, data, steps)
            check_agreement(0 * scores, slopes[0], scores, "bergson's scores", 0.05)
            yield "bergson's default", *cells(*times)


def run(rounds, only=None):
    """Each run is long, and is timed once, between two trainings."""
    table = Table(
        "meta.record, in trainings",
        *("Model", "Steps", "Storage", "ms a training step", "recording", "a query", "both", "s"),
    )
    clock = _Clock()
    for name, (build, lengths) in MODELS.items():
        if not only or name in only:
            for steps in lengths:
                for row in _rows(build(), steps, clock):
                    table.row(name, f"{steps:,}", *row)
