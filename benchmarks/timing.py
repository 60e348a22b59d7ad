"""Timing contestants in turns, and checking that they computed the same thing."""

import statistics
import time

import jax
import numpy as np

from benchmarks.recipes import WINDOW


class Run:
    """A training run that can be moved on by one step: `params, state = step(params, state, x)`."""

    def __init__(self, step, params, state, batch):
        self.step, self.params, self.state, self.batch = step, params, state, batch

    def start(self):
        self.params, self.state = self.step(self.params, self.state, self.batch)

    def __call__(self):
        self.start()
        jax.block_until_ready((self.params, self.state))


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def race(contestants, rounds, steps=WINDOW):
    """Each contestant's median milliseconds a step.

    They take turns, so that a noisy neighbour slows all alike. A turn is a whole accumulation
    window, and the first turn is not counted.
    """
    times = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, step in contestants.items():
            times[name].append(sum(seconds(step) for _ in range(steps)) / steps)
    return {name: 1e3 * statistics.median(turns[1:]) for name, turns in times.items()}


def check_agreement(start, ours, theirs, what, tolerance=1e-3):
    """The two runs must end much closer to each other than to where they began."""
    gap, travelled = (_distance(theirs, other) for other in (ours, start))
    if not gap < tolerance * travelled:
        raise SystemExit(f"{what}: the runs ended {gap:.3g} apart, after moving {travelled:.3g}.")


def _distance(a, b):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    wide = ([np.asarray(x, np.result_type(np.float32, x.dtype)) for x in pair] for pair in pairs)
    return np.linalg.norm([np.linalg.norm(x - y) for x, y in wide])


class Table:
    """A Markdown table that prints each row as soon as it is measured."""

    def __init__(self, title, *columns):
        print(f"\n### {title}\n")
        self.row(*columns)
        print("|---" * len(columns) + "|")

    def row(self, *cells):
        print("|", " | ".join(cells), "|", flush=True)
