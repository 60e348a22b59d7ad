"""Times of the same steps on the GPU that JAX finds, beside optax and torch."""

import concurrent.futures
import functools
import statistics

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks import torch_peer
from benchmarks.gpu import cases
from benchmarks.recipes import RECIPES, WINDOW
from benchmarks.timing import Run, Table, check_agreement, race
from benchmarks.trees import TREES, describe, random_tree

SUITES = {"recipes": cases.RECIPE_CASES | cases.STORAGE_CASES, "matrices": cases.MATRIX_CASES}
# Whole windows of accumulation, and whole periods of a preconditioner.
STEPS = 40


def _looped(step):
    """Steps inside one program, where the host's work on each call does not count."""

    def body(n, carry):
        params, state, grads = carry
        # Else the gradients' norm would be taken once, before the loop.
        grads, _ = jax.lax.optimization_barrier((grads, n))
        return *step(params, state, grads), grads

    return lambda *carry: jax.lax.fori_loop(0, STEPS, body, carry)[:2]


def _queued(run):
    for _ in range(STEPS - 1):
        run.start()
    run()


def _programs(name, case, lib, params):
    """A library's compiled `init`, and its steps by whether they loop."""
    init = jax.jit(case.of(lib).init).lower(params).compile()
    steps = {"calls": case.step(lib, case.of(lib))}
    if "offloaded" not in name:  # which its transfers bound, in a loop too
        steps["loop"] = _looped(steps["calls"])
    donating = {how: jax.jit(step, donate_argnums=(0, 1)) for how, step in steps.items()}
    return init, {
        how: f.lower(params, init.out_info, params).compile() for how, f in donating.items()
    }


def _time(name, programs, start, grads, rounds):
    runs = {}
    for lib, (init, steps) in programs.items():
        for how, step in steps.items():
            runs[lib, how] = Run(step, jax.tree.map(jnp.copy, start), init(start), grads)
    if torch_peer.has(name) and (name in RECIPES or name == "Muon in bfloat16"):
        runs["torch", "calls"] = torch_peer.TorchRun(name, start, grads)
    if name in RECIPES and RECIPES[name].agrees:
        pair = [runs[lib, "calls"] for lib in ("gradtx", "optax")]
        for contestant in pair * WINDOW:
            contestant()
        check_agreement(start, *(contestant.params for contestant in pair), name)
    turns = {k: x if k[1] == "loop" else functools.partial(_queued, x) for k, x in runs.items()}
    return {key: total / STEPS for key, total in race(turns, rounds, 1).items()}


def run(suite, trees, only=None, rounds=3):
    if jax.default_backend() != "gpu":
        raise SystemExit("JAX finds no GPU. For a CPU's times, run python -m benchmarks.")
    chosen = {name: case for name, case in SUITES[suite].items() if not only or name in only}
    for tree in {case.tree for case in chosen.values()} - {None} or trees:
        drawn = [random_tree(TREES[tree], seed) for seed in (0, 1)]
        typed = {case.dtype: gradtx.tree.cast(drawn, case.dtype) for case in chosen.values()}
        # All compiling ends before any timing begins.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jobs = {
                name: {
                    lib.__name__: pool.submit(_programs, name, case, lib, typed[case.dtype][0])
                    for lib in (gradtx, optax)
                    if case.of(lib) is not None
                }
                for name, case in chosen.items()
            }
        table = Table(
            f"Milliseconds a step on {jax.devices()[0].device_kind}: {describe(tree)}",
            *("Step", "gradtx", "optax", "torch", "optax ÷ gradtx"),
            *("gradtx in a loop", "optax in a loop", "optax ÷ gradtx"),
        )
        ratios = {"calls": [], "loop": []}
        for name, case in chosen.items():
            programs = {lib: job.result() for lib, job in jobs[name].items()}
            ms, cells = _time(name, programs, *typed[case.dtype], rounds), []
            for how, libs in ("calls", ("gradtx", "optax", "torch")), ("loop", ("gradtx", "optax")):
                cells += [f"{ms[lib, how]:.2f}" if (lib, how) in ms else "" for lib in libs]
                ratio = ms["optax", how] / ms["gradtx", how] if ("optax", how) in ms else None
                cells.append(f"{ratio:.2f}" if ratio else "")
                ratios[how] += [ratio] * (name in RECIPES)
            table.row(name, *cells)
        if ratios["calls"]:
            calls, loop = (f"{statistics.geometric_mean(x):.2f}" for x in ratios.values())
            table.row("Geometric mean of the float32 recipes", "", "", "", calls, "", "", loop)
