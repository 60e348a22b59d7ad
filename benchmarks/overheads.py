"""What clip + AdamW costs before its first step, and how that and a step grow with the tree."""

import functools
import gc
import statistics

import jax
import optax

import gradtx
from benchmarks.recipes import clipped, step_function
from benchmarks.timing import Run, Table, race, seconds
from benchmarks.trees import TREES, describe, random_tree


def _flattened(lib):
    return lib.flatten(clipped(lib))


def _begin(lib, shapes, build=clipped):
    """A run, with the seconds that it took to trace, and to make its first step."""
    jax.clear_caches()
    tx, params, grads = build(lib), random_tree(shapes, 0), random_tree(shapes, 1)
    state = tx.init(params)
    jitted = jax.jit(step_function(lib, tx), donate_argnums=(0, 1))
    gc.collect()  # or one contestant would pay for clearing away the other's programs
    tracing = seconds(functools.partial(jitted.trace, params, state, grads))
    run = Run(jitted, params, state, grads)
    return run, tracing, tracing + seconds(run)


def _idle(shapes):
    """A run whose step only hands its arrays back."""
    params, grads = random_tree(shapes, 0), random_tree(shapes, 1)
    step = jax.jit(lambda p, state, _: (p, state), donate_argnums=(0, 1), keep_unused=True)
    return Run(step, params, clipped(gradtx).init(params), grads)


def run(tree, rounds):
    shapes = TREES[tree]
    starts = [[_begin(lib, shapes) for lib in (gradtx, optax)] for _ in range(min(rounds, 3))]
    runs = {"gradtx": starts[-1][0][0], "optax": starts[-1][1][0]}
    ms = race(runs | {"idle": _idle(shapes)}, rounds)
    params, grads = random_tree(shapes, 0), random_tree(shapes, 1)
    eager = {
        lib.__name__: Run(
            step_function(lib, clipped(lib)), params, clipped(lib).init(params), grads
        )
        for lib in (gradtx, optax)
    }
    flat = {lib: _begin(lib, shapes, _flattened)[0] for lib in (gradtx, optax)}
    rows = {
        "tracing, s": [statistics.median(s[side][1] for s in starts) for side in (0, 1)],
        "first call, s": [statistics.median(s[side][2] for s in starts) for side in (0, 1)],
        "a step, ms": [ms["gradtx"], ms["optax"]],
        "a step inside `flatten`, ms": list(race(flat, rounds).values()),
        "a step without jit, ms": list(race(eager, rounds, 2).values()),
    }
    table = Table(f"Overheads: {describe(tree)}", "What", "gradtx", "optax", "optax ÷ gradtx")
    for name, (ours, theirs) in rows.items():
        table.row(name, f"{ours:.3g}", f"{theirs:.3g}", f"{theirs / ours:.2f}")
    table.row("a call that only passes the arrays through, ms", f"{ms['idle']:.3g}", "", "")


def run_growth(rounds):
    table = Table(
        "clip + AdamW on growing trees",
        *("Leaves", "Parameters", "gradtx ms", "optax ms", "idle ms", "optax ÷ gradtx"),
        *("gradtx first call s", "optax first call s", "gradtx temporaries MB"),
    )
    trees = [[(10, 10)] * leaves for leaves in (10, 100, 500, 1000, 5000)]
    trees += [[(500, columns)] * 50 for columns in (100, 1000, 10_000)]
    for shapes in trees:
        (ours, _, our_first), (theirs, _, their_first) = (
            _begin(lib, shapes) for lib in (gradtx, optax)
        )
        ms = race({"gradtx": ours, "optax": theirs, "idle": _idle(shapes)}, rounds, 2)
        memory = ours.step.lower(ours.params, ours.state, ours.batch).compile().memory_analysis()
        table.row(
            f"{len(shapes):,}",
            f"{sum(rows * columns for rows, columns in shapes):,}",
            *(f"{ms[lib]:.3g}" for lib in ms),
            f"{ms['optax'] / ms['gradtx']:.2f}",
            *(f"{time:.1f}" for time in (our_first, their_first)),
            f"{memory.temp_size_in_bytes / 1e6:.3f}",
        )
