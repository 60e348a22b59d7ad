"""The wider catalogue, against optax in float64, at the defaults and over the options.

Where optax is wrong, tests/rules/test_authors.py has the right numbers.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.optimizers.peer import BOTH, corrected, grid, rate, theirs
from tests.support import assert_close, draw, draws, jitted, outputs

pytestmark = pytest.mark.usefixtures("x64")

SHAPES = {"b": (3,), "t": (2, 3, 4), "u": (7, 3), "w": (3, 4)}
MASK = {"b": False, "t": True, "u": False, "w": True}
LR = {"learning_rate": 0.1}
BETAS = {"b1": 0.7, "b2": 0.8, "eps": 1e-2}
ADAM = BETAS | {"eps_root": 1e-3}
DECAY = {"weight_decay": 0.2, "mask": MASK}
NAMED_DECAY = {"weight_decay": 0.2, "weight_decay_mask": MASK}
SCHEDULED = {"learning_rate": rate}
FAST = {"betas": (0.7, 0.8), "eps": 1e-3, "estim_lr0": 0.01}

OPTIMIZERS = """adabelief adafactor adamax adamaxw ademamix adopt fromage galore lamb lars lion
madgrad muon nadam nadamw novograd optimistic_adam optimistic_adam_v2 optimistic_gradient_descent
radam rprop scale_by_madgrad scale_by_rprop sign_sgd signum sm3 sophia yogi"""
WITHOUT_ARGUMENTS = """adafactor apply_every centralize dadapt_adamw keep_params_nonnegative lbfgs
normalize normalize_by_update_norm polyak_sgd prodigy reduce_on_plateau scale_by_adamax
scale_by_ademamix scale_by_adopt scale_by_belief
scale_by_factored_rms scale_by_galore scale_by_lbfgs scale_by_lion scale_by_novograd
scale_by_optimistic_gradient scale_by_param_block_norm scale_by_param_block_rms scale_by_polyak
scale_by_radam scale_by_sign scale_by_sm3 scale_by_trust_ratio scale_by_yogi schedule_free_adamw
schedule_free_sgd zero_nans hutchinson_estimator_diag_hessian"""

CASES = [
    *((name, LR) for name in OPTIMIZERS.split()),
    *((name, {}) for name in WITHOUT_ARGUMENTS.split()),
    *grid("adabelief", SCHEDULED | ADAM | NAMED_DECAY, nesterov=BOTH),
    ("adamaxw", SCHEDULED | BETAS | DECAY),
    # optax has 1 − b2 where the authors have b2.
    ("scale_by_adan", {"b2": 0.5}),
    ("adan", LR | {"b2": 0.5}),
    ("adan", SCHEDULED | ADAM | DECAY | {"b2": 0.5, "b3": 0.6}),
    ("ademamix", LR | ADAM | DECAY | {"b3": optax.linear_schedule(0.5, 0.75, 4), "alpha": rate}),
    *grid("adopt", LR | BETAS, nesterov=BOTH, use_clipping=BOTH),
    ("nadamw", SCHEDULED | ADAM | DECAY),
    *grid("radam", SCHEDULED | ADAM, b2=(0.8, 0.98), nesterov=BOTH, threshold=(4.2,)),
    ("scale_by_yogi", ADAM | {"initial_accumulator_value": 0.5}),
    *grid("scale_by_lion", {"b1": 0.5, "b2": 0.7, "smooth_beta": 2.0}, mode=("smooth", "refined")),
    ("lion", SCHEDULED | DECAY | {"b1": 0.8, "b2": 0.3}),
    ("signum", LR | {"beta": 0.4}),
    # optax leaves the first size unbounded, so it is within the bounds here.
    (
        "rprop",
        {
            "learning_rate": 0.4,
            "eta_minus": 0.3,
            "eta_plus": 1.5,
            "min_step_size": 0.1,
            "max_step_size": 0.45,
        },
    ),
    ("lamb", SCHEDULED | ADAM | DECAY),
    (
        "lars",
        SCHEDULED
        | NAMED_DECAY
        | {"trust_coefficient": 0.1, "eps": 0.1, "trust_ratio_mask": MASK, "nesterov": True},
    ),
    ("fromage", SCHEDULED | {"min_norm": 3.0}),
    ("novograd", SCHEDULED | ADAM | {"weight_decay": 0.2}),
    *grid(
        "adafactor",
        SCHEDULED | {"min_dim_size_to_factor": 3, "decay_offset": -2, "eps": 1e-2},
        momentum=(None, 0.6),
        factored=BOTH,
    ),
    (
        "adafactor",
        LR
        | {
            "clipping_threshold": None,
            "multiply_by_parameter_scale": False,
            "weight_decay_rate": 0.1,
            "weight_decay_mask": MASK,
        },
    ),
    ("scale_by_sm3", BETAS),
    ("scale_by_optimistic_gradient", {"alpha": 0.3, "beta": 0.6}),
    ("optimistic_adam", LR | ADAM | {"optimism": 0.02, "nesterov": False}),
    ("scale_by_distance_over_gradients", {"param_dtype": float}),
    (
        "scale_by_distance_over_gradients",
        {"param_dtype": float, "reps_rel": 0.1, "eps": 0.1, "global_scale": 0.5},
    ),
    # optax divides by `scaling`, where it should multiply.
    *grid(
        "polyak_sgd",
        {"scaling": 1.0, "f_min": 20.0, "eps": 0.1, "max_learning_rate": 0.3},
        variant=("sps", "sps+"),
    ),
    ("dadapt_adamw", FAST | NAMED_DECAY | {"learning_rate": lambda n: 10 * rate(n)}),
    *grid(
        "prodigy",
        FAST | NAMED_DECAY | {"estim_lr_coef": 2.0},
        safeguard_warmup=BOTH,
        beta3=(None, 0.5),
    ),
    ("madgrad", SCHEDULED | {"momentum": 0.5, "weight_decay": 0.2, "eps": 0.01}),
    # During a warm-up optax's weights are a step ahead, which cannot show at the power 0.
    ("schedule_free_sgd", LR | {"warmup_steps": 4, "weight_lr_power": 0.0}),
    ("schedule_free_adamw", LR | {"warmup_steps": 4, "weight_lr_power": 0.0}),
    ("schedule_free_sgd", LR | {"b1": 0.6, "weight_decay": 0.2, "weight_lr_power": 1.0}),
    ("schedule_free_adamw", LR | BETAS | {"weight_decay": 0.2}),
    *grid(
        "sophia",
        SCHEDULED | BETAS | NAMED_DECAY | {"gamma": 2.0, "update_interval": 3},
        clip_threshold=(None, 3.0),
    ),
    *grid("muon", SCHEDULED | NAMED_DECAY, preconditioning=("spectral", "aol", "schatten")),
    (
        "muon",
        LR | {"ns_coeffs": "dion", "nesterov": False, "adaptive": True, "consistent_rms": 0.2},
    ),
    (
        "muon",
        LR
        | {
            "ns_steps": 7,
            "beta": 0.6,
            "adam_learning_rate": 0.01,
            "adam_b1": 0.5,
            "adam_weight_decay": 0.1,
        },
    ),
    (
        "muon",
        LR
        | {
            "muon_weight_dimension_numbers": {
                "b": None,
                "t": optax.contrib.MuonDimensionNumbers((0, 2), 1),
                "u": None,
                "w": optax.contrib.MuonDimensionNumbers(),
            }
        },
    ),
    (
        "muon",
        LR
        | {
            "muon_weight_dimension_numbers": lambda p: jax.tree.map(
                lambda x: optax.contrib.MuonDimensionNumbers(-2, -1) if x.ndim > 1 else None, p
            )
        },
    ),
    ("galore", SCHEDULED | DECAY | {"rank": 2, "update_proj_gap": 3, "scale": 0.5}),
    (
        "galore",
        LR
        | {
            "rank": 2,
            "weight_dimension_numbers": lambda p: {
                k: optax.contrib.GaLoreDimensionNumbers((0, 1), 2) if k == "t" else None for k in p
            },
        },
    ),
    *grid("lbfgs", SCHEDULED | {"memory_size": 3, "linesearch": None}, scale_init_precond=BOTH),
    ("lbfgs", {"memory_size": 1}),
    ("noisy_sgd", LR | {"key": 3}),
    ("add_noise", {"eta": 0.5, "gamma": 0.7, "key": jax.random.key(4)}),
    ("apply_every", {"k": 3}),
    ("clip_by_block_rms", {"threshold": 1.0}),
    *grid("adaptive_grad_clip", {"clipping": 0.8, "eps": 1.0}, axis=(None, -1)),
    ("normalize_by_update_norm", {"scale_factor": -0.5, "eps": 0.1}),
    ("scale_by_param_block_rms", {"min_scale": 1.0}),
    (
        "reduce_on_plateau",
        {"factor": 0.5, "patience": 1, "cooldown": 1, "min_scale": 0.2, "accumulation_size": 2},
    ),
    ("stateless", {"f": lambda u, p: jax.tree.map(lambda g, x: jnp.sin(g * x), u, p)}),
    ("stateless_with_tree_map", {"f": lambda g, x: jnp.sin(g * x)}),
]


def descent(lib, *links):
    return lib.chain(lib.sgd(1.0), *links)


def adversary(lib):
    return lib.chain(lib.normalize(), lib.sgd(rate, 0.5))


COMPOSITIONS = {
    "mechanize": lambda lib: lib.mechanize(lib.adam(1.0)),
    "mechanize, options": lambda lib: lib.mechanize(lib.sgd(rate), 0.3, 1e-3, 0.1, 3),
    "schedule_free": lambda lib: lib.schedule_free(lib.sgd(rate), rate, 0.7),
    "sam": lambda lib: lib.sam(lib.adam(rate), adversary(lib)),
    "sam, kept": lambda lib: lib.sam(lib.adamw(0.1, weight_decay=0.3), adversary(lib), 3, False),
    "sam, opaque": lambda lib: lib.sam(lib.adam(rate), adversary(lib), 3, opaque_mode=True),
    "flatten": lambda lib: lib.flatten(lib.lamb(0.1)),
    "selective_transform": lambda lib: lib.selective_transform(lib.adamw(0.1), freeze_mask=MASK),
    "conditionally_mask": lambda lib: lib.conditionally_mask(lib.adam(rate), lambda n: n % 3 > 0),
    "conditionally_transform": lambda lib: lib.chain(
        lib.conditionally_transform(lib.ema(0.5), lambda n, value, **_: value < 45, True),
        lib.sgd(0.1),
    ),
    "galore on momentum": lambda lib: lib.galore(0.1, 2, 3, base_optimizer=lib.trace(0.5)),
    "backtracking": lambda lib: descent(lib, lib.scale_by_backtracking_linesearch(15)),
    "backtracking, options": lambda lib: descent(
        lib, lib.scale_by_backtracking_linesearch(2, 0.3, 0.5, 3.0, 4.0, 1e-3, 1e-3, True)
    ),
    "zoom": lambda lib: descent(lib, lib.scale_by_zoom_linesearch(15)),
    "zoom, exact": lambda lib: descent(lib, lib.scale_by_zoom_linesearch(15, curv_rtol=0.01)),
    "zoom, widening": lambda lib: lib.chain(
        lib.sgd(0.01),
        lib.scale_by_zoom_linesearch(9, 30.0, curv_rtol=0.1, initial_guess_strategy="one"),
    ),
    "zoom, failing": lambda lib: descent(
        lib,
        lib.scale_by_zoom_linesearch(
            3, curv_rtol=1e-6, approx_dec_rtol=None, stepsize_precision=0.3
        ),
    ),
}

# optax takes these in float32 whatever the input: Adafactor's decay, GaLore's singular vectors,
# ADOPT's bound, MADGRAD's √t, and a warm-up.
LOOSE = {"adafactor", "scale_by_factored_rms", "galore", "scale_by_galore", "galore on momentum"}
LOOSE |= {"adopt", "scale_by_adopt", "madgrad", "scale_by_madgrad"}
LOOSE |= {"schedule_free_sgd", "schedule_free_adamw"}


def loss(params, shift=0.0):
    flat = jnp.concatenate([x.ravel() for x in jax.tree.leaves(params)])
    wobble = jnp.sin(2 * flat + jnp.roll(flat, 1) + shift * jnp.arange(len(flat)))
    return jnp.sum(jnp.log(jnp.cosh(flat)) + 0.3 * wobble + 0.3 * flat**2)


# Compiled apart from the steps, so that all cases share it.
value_and_grad = jax.jit(jax.value_and_grad(loss))


def trajectory(lib, tx, wanted, steps=9):
    @jax.jit
    def step(params, state, shift, value, grad):
        def here(params):
            return loss(params, shift)

        offered = {"value": value, "grad": grad, "value_fn": here, "obj_fn": here}
        offered["grad_fn"] = lambda params, _: jax.grad(here)(params)
        updates, state = tx.update(grad, state, params, **{k: offered[k] for k in wanted})
        return lib.apply_updates(params, updates), state

    params = start = jax.device_put(draw(0, float, SHAPES))
    state = tx.init(params)
    for n in range(steps):
        shift = 0.0 if "value_fn" in wanted else 0.02 * n
        params, state = step(params, state, shift, *value_and_grad(params, shift))
    return gradtx.tree.sub(params, start)


def assert_same_run(name, build):
    ours = build(gradtx)
    wanted = {name for link in ours.walk() for name in link.extra_args}
    wanted |= {"sam, opaque": {"grad_fn"}, "conditionally_transform": {"value"}}.get(name, set())
    expected = trajectory(optax, build(corrected), wanted)
    size = gradtx.tree.norm(expected, np.inf)
    assert size > 0
    assert_close(
        trajectory(gradtx, ours, wanted), expected, 0, size * (1e-5 if name in LOOSE else 1e-9)
    )


def last_of_each_name_by_default():
    """A name's last case sets the most options. Bare rules are mostly inside the optimizers."""
    last = dict(CASES)
    for name, options in CASES:
        quick = options is last[name] and (options or not name.startswith("scale_by"))
        yield pytest.param(name, options, id=name, marks=[pytest.mark.exhaustive] * (not quick))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize(("name", "options"), list(last_of_each_name_by_default()))
def test_options(name, options):
    def build(lib):
        tx = getattr(lib, name)(**options)
        return lib.chain(tx, lib.scale(-0.1)) if name.startswith("scale_by") else tx

    assert_same_run(name, build)


@pytest.mark.parametrize("name", COMPOSITIONS)
@pytest.mark.exhaustive
def test_compositions(name):
    assert_same_run(name, COMPOSITIONS[name])


def test_a_delayed_rprop_is_optaxs_own():
    ours, late = gradtx.scale_by_rprop(0.5, delayed=True), optax.scale_by_rprop(0.5)
    gradients = draws(6, float)
    assert_close(outputs(ours, gradients), outputs(jitted(late), gradients), 1e-12)


@pytest.mark.exhaustive
def test_scale_by_muon_alone():
    grads = draw(0, float, {"wide": (25, 40), "square": (25, 25), "tall": (90, 9)})
    axes = dict.fromkeys(grads, optax.contrib.MuonDimensionNumbers())
    pair = [lib.scale_by_muon(weight_dimension_numbers=axes) for lib in (gradtx, theirs)]
    assert_close(*(tx.update(grads, tx.init(grads))[0] for tx in pair), 0, 1e-11)


@pytest.mark.exhaustive
@pytest.mark.parametrize("reset", BOTH)
def test_lookahead_with_paired_params_and_with_plain_ones(reset):
    def run(lib, params):
        tx = lib.chain(lib.clip(1.0), lib.lookahead(lib.adam(rate), 3, 0.4, reset))
        state = tx.init(params)
        for _ in range(8):
            grads = jax.grad(loss)(getattr(params, "fast", params))
            updates, state = tx.update(grads, state, params)
            params = lib.apply_updates(params, updates)
        return params, state

    start = draw(0, float), draw(1, float)
    expected = run(optax, optax.LookaheadParams(*start))[0]
    assert_close(tuple(run(gradtx, gradtx.LookaheadParams(*start))[0]), tuple(expected), 1e-9)
    params, state = run(gradtx, start[0])
    expected = run(optax, optax.LookaheadParams.init_synced(start[0]))[0]
    assert_close((params, state.slow), tuple(expected), 1e-9)


@pytest.mark.exhaustive
def test_private_aggregation_and_clipping_of_examples():
    grads = draw(1, float, {"b": (5, 3), "w": (5, 2, 3)})

    def results(lib):
        tx = lib.dpsgd(0.1, 2.9, 0.5, key=7, momentum=0.5)
        first, state = tx.update(grads, tx.init(draw(0, float)), draw(0, float))
        by_layer = [lib.per_example_layer_norm_clip(grads, 2.9, uniform) for uniform in BOTH]
        return (
            first,
            tx.update(grads, state)[0],
            lib.per_example_global_norm_clip(grads, 2.9),
            by_layer,
        )

    assert_close(results(gradtx), results(theirs), 1e-9)


@pytest.mark.exhaustive
def test_schedule_free_evaluation_point():
    def evaluated(lib):
        tx, params = lib.schedule_free_adamw(0.1), {"b1": jnp.ones(2), "z": jnp.arange(3.0)}
        state = tx.init(params)
        for _ in range(4):
            updates, state = tx.update(jax.grad(loss)(params), state, params)
            params = lib.apply_updates(params, updates)
        return lib.schedule_free_eval_params(state, params)

    assert_close(evaluated(gradtx), evaluated(theirs), 1e-9)


def test_monitors():
    def measured(lib):
        size = gradtx.global_norm
        tx = lib.monitor({"norm": size, "mean": lib.measure_with_ema(size, 0.5)})
        state = tx.update(draw(1, float), tx.init(draw(0, float)))[1]
        last = lib.snapshot("size", size)
        once = last.update(draw(3, float), last.init(draw(0, float)))[1]
        return tx.update(draw(2, float), state)[1].measurements, once.measurement

    assert_close(measured(gradtx), measured(optax), 1e-12)
