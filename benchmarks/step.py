"""`update` + `apply_updates` under a `jit` that donates the params and the state."""

import functools
import statistics

import jax
import optax

import gradtx
from benchmarks import torch_peer
from benchmarks.recipes import RECIPES, WINDOW, one_call, step_function
from benchmarks.timing import Run, Table, check_agreement, race
from benchmarks.trees import TREES, describe, random_tree


def donating(step, params, state, grads):
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, grads).compile()
    return Run(compiled, params, state, grads)


def _three_passes(params, state, grads):
    return jax.tree.map(lambda p, g: p + g, params, grads), state


def run(tree, rounds, only=None, dtype="float32"):
    draw = functools.partial(random_tree, TREES[tree], dtype=dtype)
    start, grads = draw(0), draw(1)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(start))
    floor = donating(_three_passes, draw(0), (), grads)
    table = Table(
        f"One step in {dtype}: {describe(tree)}",
        *("Recipe", "gradtx ms", "optax ms", "torch ms", "optax ÷ gradtx", "gradtx ÷ floor"),
        *("gradtx temporaries", "optax temporaries"),
    )

    def row(label, name, our_step):
        recipe, runs = RECIPES[name], {}
        for lib, step in (gradtx, our_step), (optax, step_function):
            tx, params = recipe.build(lib), draw(0)
            runs[lib.__name__] = donating(step(lib, tx), params, tx.init(params), grads)
        temporaries = [r.step.memory_analysis().temp_size_in_bytes / size for r in runs.values()]
        if torch_peer.has(name) and dtype == "float32":
            runs["torch"] = torch_peer.TorchRun(name, start, grads)
        for contestant in runs.values():
            for _ in range(WINDOW):
                contestant()
        for peer in runs.keys() - {"gradtx"}:
            # In other types optax computes something else; see docs/from-optax.md.
            if getattr(runs[peer], "comparable", recipe.agrees and dtype == "float32"):
                what = f"{name}, against {peer}"
                check_agreement(start, runs["gradtx"].params, runs[peer].params, what)
        ms = race(runs | {"floor": floor}, rounds)
        table.row(
            label,
            *(f"{ms[lib]:.1f}" if lib in ms else "" for lib in ("gradtx", "optax", "torch")),
            f"{ms['optax'] / ms['gradtx']:.2f}",
            f"{ms['gradtx'] / (ms['floor'] / 3 * recipe.passes):.2f}",
            *(f"{share:.1%}" for share in temporaries),
        )
        return ms["optax"] / ms["gradtx"]

    names = [name for name in RECIPES if not only or name in only]
    ratios = [row(name, name, step_function) for name in names]
    table.row("Geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}", "", "", "")
    for name in (name for name in names if RECIPES[name].window > 1):
        row(f"{name}, `apply_gradients`", name, one_call)
