"""Whole training steps, forward and backward pass included, of a transformer language model."""

import jax
import optax

import gradtx
from benchmarks.models import language_loss
from benchmarks.recipes import RECIPES, step_function
from benchmarks.timing import Run, Table, check_agreement, race
from benchmarks.trees import TREES, describe, random_tree

TOKENS = (2, 32)


def _training_run(lib, recipe, shapes):
    tx, params = recipe.build(lib), random_tree(shapes, 0)
    optimize, state = step_function(lib, tx), tx.init(params)
    tokens = jax.random.randint(jax.random.key(0), TOKENS, 0, shapes["embedding"][0])

    def step(params, state, tokens):
        return optimize(params, state, jax.grad(language_loss)(params, tokens))

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, tokens).compile()
    return Run(compiled, params, state, tokens)


def run(tree, rounds):
    shapes = TREES[tree]
    if "embedding" not in shapes:
        return
    table = Table(
        f"A whole training step on {TOKENS[0] * TOKENS[1]} tokens: {describe(tree)}",
        *("Recipe", "gradtx ms", "optax ms", "optax ÷ gradtx"),
        *("gradtx temporaries MB", "optax temporaries MB"),
    )
    for name, recipe in RECIPES.items():
        runs = {lib.__name__: _training_run(lib, recipe, shapes) for lib in (gradtx, optax)}
        # Training amplifies rounding errors, so the runs are compared at their first update.
        for contestant in runs.values():
            for _ in range(recipe.window):
                contestant()
        if recipe.agrees:
            check_agreement(random_tree(shapes, 0), *(r.params for r in runs.values()), name, 0.02)
        ms = race(runs, rounds)
        table.row(
            name,
            *(f"{ms[lib]:.1f}" for lib in runs),
            f"{ms['optax'] / ms['gradtx']:.2f}",
            *(f"{r.step.memory_analysis().temp_size_in_bytes / 1e6:.1f}" for r in runs.values()),
        )
