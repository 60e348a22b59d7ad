"""One donated step of what optax has too, apart from the recipes that `step` times."""

import statistics
import types

import jax
import jax.numpy as jnp
import optax
import optax.contrib

import gradtx
from benchmarks.recipes import RATE
from benchmarks.step import donating
from benchmarks.timing import Table, check_agreement, race
from benchmarks.trees import TREES, describe, random_tree

OPTAX = types.SimpleNamespace(**vars(optax.contrib) | vars(optax))
STEPS = 2
EXAMPLES = 4

_WITH_A_RATE = """adabelief adagrad adamax adamaxw ademamix adopt amsgrad fromage galore lars
madgrad nadam nadamw novograd optimistic_adam_v2 optimistic_gradient_descent radam rprop
schedule_free_adamw schedule_free_sgd sign_sgd signum sm3 sophia yogi"""


def _before_sgd(name, *args):
    return lambda lib: lib.chain(getattr(lib, name)(*args), lib.sgd(RATE))


def _matrix_axes(params):
    matrix = optax.contrib.MuonDimensionNumbers()
    axes = jax.tree.map(lambda p: matrix if p.ndim == 2 else None, params)
    return axes | {"embedding": None} if "embedding" in axes else axes


BUILDERS = {
    **{name: lambda lib, name=name: getattr(lib, name)(RATE) for name in _WITH_A_RATE.split()},
    "dadapt_adamw": lambda lib: lib.dadapt_adamw(estim_lr0=RATE),
    "prodigy": lambda lib: lib.prodigy(estim_lr0=RATE),
    "polyak_sgd": lambda lib: lib.polyak_sgd(),
    "noisy_sgd": lambda lib: lib.noisy_sgd(RATE, key=0),
    "dpsgd": lambda lib: lib.dpsgd(RATE, 1.0, 0.01, key=0),
    "lbfgs": lambda lib: lib.lbfgs(),
    "muon": lambda lib: lib.muon(RATE, muon_weight_dimension_numbers=_matrix_axes),
    "mechanize": lambda lib: lib.mechanize(lib.adam(1.0), s_init=RATE),
    "lookahead": lambda lib: lib.lookahead(lib.adam(RATE), 2, 0.5),
    "sam": lambda lib: lib.sam(lib.adam(RATE), lib.chain(lib.normalize(), lib.sgd(0.05))),
    "conditionally_mask": lambda lib: lib.conditionally_mask(lib.adam(RATE), lambda n: n % 2 == 0),
    "flatten": lambda lib: lib.flatten(lib.adam(RATE)),
    "backtracking": lambda lib: lib.chain(lib.sgd(1.0), lib.scale_by_backtracking_linesearch(9)),
    "reduce_on_plateau": lambda lib: lib.chain(lib.adam(RATE), lib.reduce_on_plateau()),
    "keep_params_nonnegative": lambda lib: lib.chain(lib.sgd(RATE), lib.keep_params_nonnegative()),
    "adaptive_grad_clip": _before_sgd("adaptive_grad_clip", 0.5),
    "apply_every": _before_sgd("apply_every", 2),
    "centralize": _before_sgd("centralize"),
    "clip_by_block_rms": _before_sgd("clip_by_block_rms", 0.01),
    "normalize_by_update_norm": _before_sgd("normalize_by_update_norm", 100.0),
    "scale_by_distance_over_gradients": _before_sgd("scale_by_distance_over_gradients", 0.1),
    "zero_nans": _before_sgd("zero_nans"),
}

# optax has none of these, so they stand beside its AdamW, to show what they cost.
OURS_ALONE = {
    "cautious": gradtx.cautious(gradtx.adamw(RATE)),
    "graft": gradtx.graft(gradtx.scale_by_sign(), gradtx.adamw(RATE)),
    "shampoo": gradtx.shampoo(RATE),
    "soap": gradtx.soap(RATE),
}


def _bowl(params):
    return sum(jnp.vdot(p, p + p * p * p) for p in jax.tree.leaves(params)) / 3


def pair(name):
    """gradtx's transformation of this name, and optax's or else its AdamW."""
    if name in BUILDERS:
        return BUILDERS[name](gradtx), BUILDERS[name](OPTAX)
    return OURS_ALONE[name], optax.adamw(RATE)


def step_function(name, lib, tx):
    """A step that passes whichever keyword arguments this case needs."""
    wanted = {keyword for link in pair(name)[0].walk() for keyword in link.extra_args}

    def step(params, state, grads):
        offered = {"value": 1.0, "value_fn": _bowl, "obj_fn": _bowl}
        if "value_fn" in wanted:
            offered["value"], grads = jax.value_and_grad(_bowl)(params)
        extra = {name: offered.get(name, grads) for name in wanted}
        updates, state = tx.update(grads, state, params, **extra)
        return lib.apply_updates(params, updates), state

    return step


def _run(name, lib, tx, shapes, grads):
    params = random_tree(shapes, 0)
    if name == "lookahead":
        params = lib.LookaheadParams(params, random_tree(shapes, 0))
    # Some of optax's states share their buffers, which could then not be donated.
    state = jax.tree.map(jnp.copy, tx.init(params))
    return donating(step_function(name, lib, tx), params, state, grads)


def run(tree, rounds, only=None):
    shapes = TREES[tree]
    start, plain_grads = random_tree(shapes, 0), random_tree(shapes, 1)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(start))
    table = Table(
        f"One step of each: {describe(tree)}",
        *("Name", "gradtx ms", "optax ms", "optax ÷ gradtx"),
        *("gradtx temporaries", "optax temporaries"),
    )
    ratios = []
    for name in only or [*sorted(BUILDERS), *OURS_ALONE]:
        shared = name in BUILDERS
        ours, theirs = pair(name)
        grads = plain_grads
        if name == "dpsgd":
            grads = jax.tree.map(lambda g: jnp.stack([g] * EXAMPLES), grads)
        runs = {
            "gradtx": _run(name, gradtx, ours, shapes, grads),
            "optax": _run(name, optax, theirs, shapes, grads),
        }
        for contestant in [*runs.values()] * STEPS:
            contestant()
        if name == "rprop":
            # optax makes each step one call late.
            runs["optax"]()
        if shared:
            ends = (getattr(r.params, "fast", r.params) for r in runs.values())
            check_agreement(start, *ends, name, 0.02)
        # Ten steps hold one refresh of a preconditioner or a Hessian.
        ms = race(runs, rounds, 10 if name in ("shampoo", "soap", "sophia") else STEPS)
        ratios += [ms["optax"] / ms["gradtx"]] * shared
        table.row(
            f"`{name}`" if shared else f"`{name}`, beside AdamW",
            *(f"{ms[lib]:.1f}" for lib in runs),
            f"{ms['optax'] / ms['gradtx']:.2f}",
            *(f"{r.step.memory_analysis().temp_size_in_bytes / size:.0%}" for r in runs.values()),
        )
    if ratios:
        table.row(
            "Geometric mean of the shared",
            "",
            "",
            f"{statistics.geometric_mean(ratios):.2f}",
            "",
            "",
        )
