"""Meta-gradients through Adam, by the start and the rate."""

import functools
import math
import statistics

import jax
import optax

import gradtx
from benchmarks import higher_peer
from benchmarks.models import language_model, mlp
from benchmarks.timing import Table, check_agreement, race, seconds

RATE = 1e-3
# Without it optax's meta-gradients are NaN wherever a gradient is 0. gradtx gets the same.
EPS_ROOT = 1e-12
MODELS = {"MLP": mlp, "transformer": language_model}


def _by_unroll(loss, params, rate, batches):
    return gradtx.meta.unroll(loss, gradtx.adam(rate, eps_root=EPS_ROOT), params, batches).params


def _by_optax(loss, params, rate, batches, wrap=lambda step: step):
    tx = optax.adam(rate, eps_root=EPS_ROOT)

    def step(carry, batch):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(wrap(step), (params, tx.init(params)), batches)[0][0]


TRAINERS = {
    "gradtx": _by_unroll,
    "optax, plain scan": _by_optax,
    "optax, a checkpoint a step": functools.partial(
        _by_optax, wrap=functools.partial(jax.checkpoint, prevent_cse=False)
    ),
}


class Program:
    """A function of the start, the rate and the batches, compiled for a number of steps."""

    def __init__(self, function, model, steps):
        self.arguments = model.params, RATE, model.batches(steps)
        self.compile_seconds = seconds(lambda: self._compile(function))
        self.megabytes = self.compiled.memory_analysis().temp_size_in_bytes / 1e6

    def _compile(self, function):
        self.compiled = jax.jit(function).lower(*self.arguments).compile()

    def __call__(self):
        return jax.block_until_ready(self.compiled(*self.arguments))


def outer_loss(model, train):
    def loss(params, rate, batches):
        first = jax.tree.map(lambda x: x[0], batches)
        return model.loss(train(model.loss, params, rate, batches), first)

    return loss


def run(rounds, steps=100):
    table = Table(
        f"A meta-gradient through {steps} steps of Adam",
        *("Model", "Method", "s", "÷ gradtx", "MB", "÷ gradtx", "compile s"),
    )
    gains = []
    for name, build in MODELS.items():
        model = build()
        programs = {
            method: Program(jax.grad(outer_loss(model, train), (0, 1)), model, steps)
            for method, train in TRAINERS.items()
        }
        if higher_peer.INSTALLED and name == "MLP":
            programs["higher"] = higher_peer.HigherRun(model, RATE, steps)
        ours, theirs = programs["gradtx"](), programs["optax, plain scan"]()
        for part, what in enumerate(("start", "rate")):
            origin = jax.tree.map(lambda x: 0 * x, ours[part])
            check_agreement(origin, ours[part], theirs[part], f"{name}, by the {what}", 0.05)
        ms = race(programs, rounds, steps=1)
        gains.append(ms["optax, plain scan"] / ms["gradtx"])
        for method, program in programs.items():
            table.row(
                name,
                method,
                *(f"{ms[method] / 1e3:.2f}", f"{ms[method] / ms['gradtx']:.2f}"),
                f"{program.megabytes:.0f}",
                f"{program.megabytes / programs['gradtx'].megabytes:.1f}",
                f"{program.compile_seconds:.1f}" if program.compile_seconds else "",
            )
    mean = statistics.geometric_mean(gains)
    table.row("Geometric mean", "optax, plain scan", "", f"{mean:.2f}", "", "", "")


def run_horizon(rounds):
    model = mlp((64, 128, 128, 16))
    loss = outer_loss(model, _by_unroll)
    modes = {"reverse": jax.grad(loss, (0, 1)), "forward, by the rate": jax.jacfwd(loss, 1)}
    table = Table("Longer runs of a small MLP", "Mode", "Steps", "ms a step", "MB", "compile s")
    for mode, function in modes.items():
        programs = {steps: Program(function, model, steps) for steps in (100, 1000, 10_000)}
        for steps, ms in race(programs, rounds, steps=1).items():
            program = programs[steps]
            cells = (
                f"{ms / steps:.3f}",
                f"{program.megabytes:.2f}",
                f"{program.compile_seconds:.1f}",
            )
            table.row(mode, f"{steps:,}", *cells)


def run_methods(rounds, steps=100):
    model, meta = mlp(), gradtx.meta

    def unrolled(**options):
        def train(loss, params, rate, batches):
            return meta.unroll(loss, gradtx.adam(rate), params, batches, **options).params

        return outer_loss(model, train)

    def implicitly(penalty, params, rate, batches):
        def loss(params, batch):
            return model.loss(params, batch) + penalty * gradtx.tree.vdot(params, params)

        first = jax.tree.map(lambda x: x[0], batches)
        end = meta.unroll(loss, gradtx.adam(rate), params, batches, truncate=0).params
        limits = {"tolerance": math.inf, "max_distance": math.inf}
        end = meta.at_minimum(
            lambda p: loss(p, first), end, solver=meta.conjugate_gradient(20), **limits
        )
        return model.loss(end, first)

    def with_learned_rate(method, **options):
        def call(params, rate, batches):
            tx = meta.learnable(gradtx.adam(rate), "learning_rate")
            return method(model.loss, tx, params, batches, **options)[:2]

        return call

    methods = {
        "training alone": unrolled(),
        "`unroll`, reverse": jax.grad(unrolled(), (0, 1)),
        "the same, within 40 MB": jax.grad(unrolled(memory_budget=40e6), (0, 1)),
        "the same, `truncate=10`": jax.grad(unrolled(truncate=10), (0, 1)),
        "`first_order`, by the start": jax.grad(unrolled(first_order=True)),
        "`unroll`, forward, by the rate": jax.jacfwd(unrolled(), 1),
        "optax in a scan, forward, by the rate": jax.jacfwd(outer_loss(model, _by_optax), 1),
        "`at_minimum`, 20 products": functools.partial(jax.grad(implicitly), 1e-3),
        "`online`, the rate": with_learned_rate(meta.online, outer=gradtx.adam(0.01)),
        "`antithetic_es`, 8 pairs": with_learned_rate(
            meta.antithetic_es, noise_key=jax.random.key(0), pairs=8
        ),
    }
    programs = {name: Program(function, model, steps) for name, function in methods.items()}
    table = Table(f"Each method on the MLP, {steps} steps", "Method", "s", "÷ training", "MB")
    ms = race(programs, rounds, steps=1)
    for name, program in programs.items():
        cells = f"{ms[name] / 1e3:.2f}", f"{ms[name] / ms['training alone']:.1f}"
        table.row(name, *cells, f"{program.megabytes:.0f}")
