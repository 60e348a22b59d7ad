"""`update` + `apply_updates` with no `jit` around them."""

import statistics

import optax

import gradtx
from benchmarks.recipes import RECIPES, WINDOW, step_function
from benchmarks.timing import Run, Table, check_agreement, race
from benchmarks.trees import TREES, describe, random_tree


def run(tree, rounds):
    start, grads = random_tree(TREES[tree], 0), random_tree(TREES[tree], 1)
    table = Table(
        f"Without jit: {describe(tree)}", "Recipe", "gradtx ms", "optax ms", "optax ÷ gradtx"
    )
    plain = []
    for name, recipe in RECIPES.items():
        runs = {}
        for lib in (gradtx, optax):
            tx = recipe.build(lib)
            runs[lib.__name__] = Run(step_function(lib, tx), start, tx.init(start), grads)
        # Here optax compiles a `cond` again at every call, so one window is all there is time for.
        recompiles = "accumulate" in name or "finite" in name
        ms = race(runs, 1 if recompiles else rounds, steps=WINDOW // 2)
        if recipe.agrees:
            check_agreement(start, runs["gradtx"].params, runs["optax"].params, name)
        ratio = ms["optax"] / ms["gradtx"]
        plain += [] if recompiles else [ratio]
        table.row(name, *(f"{ms[lib]:.1f}" for lib in runs), f"{ratio:.1f}")
    mean = statistics.geometric_mean(plain)
    table.row("Geometric mean, where optax does not recompile", "", "", f"{mean:.1f}")
