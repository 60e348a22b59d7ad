"""The wrappers, and the primitives that no optimizer holds, beside their oracles."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.linalg import norm

import gradtx
from gradtx import chain, sgd
from tests.authors import papers, searches
from tests.authors.optimizers import ADAM, RATE
from tests.authors.papers import AdamDirection, Momentum, by_leaf, descent, rms
from tests.authors.problem import EARLY_WARM_UP, LEAVES, LOSSES, SIZE, WARM_UP
from tests.authors.runs import Case, table, warmed

IN_W = np.arange(SIZE) >= LEAVES["w"].start
ONLY_W = {"b": False, "w": True}


def link(build, direction):
    """A link ahead of plain gradient descent, and its output as a function of g, x and t."""
    return Case(lambda: chain(build(), sgd(0.1)), lambda: descent(direction))


def unchanged(wrap):
    """A wrapper that must leave Adam's steps as they are."""
    return Case(lambda: wrap(gradtx.adam(RATE)), "Adam")


def on_plateau(oracle, values=LOSSES, **options):
    return Case(
        lambda: chain(sgd(0.1), gradtx.reduce_on_plateau(0.5, **options)), oracle, values=values
    )


def unitwise(shape, axes):
    return Case(
        lambda: chain(gradtx.adaptive_grad_clip(1.5, 0.1), sgd(0.1)),
        lambda: papers.unitwise_clip(1.5, 0.1, shape, axes),
        shape,
    )


def zoom(lr, c1, c2):
    options = {"slope_rtol": c1, "curv_rtol": c2, "initial_guess_strategy": "one"}
    return Case(
        lambda: chain(sgd(lr), gradtx.scale_by_zoom_linesearch(20, **options)),
        lambda: searches.steepest(lr, searches.wolfe(c1, c2)),
        steady=True,
    )


def partitioned(partition):
    def oracle():
        heavy = Momentum(0.1, 0.8)
        return descent(lambda g, *_: np.where(IN_W, -heavy(g), 0.2 * np.sign(g)), 1)

    parts = {True: sgd(0.1, 0.8), False: gradtx.sign_sgd(0.2)}
    return Case(lambda: partition(parts, ONLY_W), oracle)


def momentum_when(condition, otherwise):
    """Heavy-ball steps that see only the gradients for which `condition(g, t)` holds."""
    heavy = Momentum(1, 0.8)
    return descent(lambda g, x, t: -heavy(g) if condition(g, t) else otherwise * g)


def spoiled():
    """Makes the large elements of a gradient NaN."""
    return gradtx.stateless_with_tree_map(lambda g, p: jnp.where(abs(g) > 8, jnp.nan, g))


def averages(decay):
    points = np.array(list(descent(lambda g, *_: g)))
    for t in range(len(points)):
        yield np.average(points[: t + 1], 0, decay ** np.arange(t, -1, -1))


def ascent(rho, momentum=None):
    return chain(gradtx.normalize(), sgd(rho, momentum))


def not_third(t):
    return t % 3 != 1


def root_of_sum():
    seen = []

    def direction(g):
        seen.append(g**2)
        return g / np.sqrt(0.1 + 1e-7 + sum(seen))

    return direction


CASES = {
    "lookahead": Case(lambda: gradtx.lookahead(gradtx.adam(RATE), 3, 0.4), "Lookahead"),
    "lookahead reset": Case(
        lambda: gradtx.lookahead(sgd(0.1, 0.8), 3, 0.4, reset_state=True), "Lookahead reset"
    ),
    "sam": Case(
        lambda: gradtx.sam(sgd(0.1, 0.8), ascent(0.5)),
        lambda: papers.sam_by_turns(Momentum(0.1, 0.8), 0.5),
    ),
    "sam opaque": Case(
        lambda: gradtx.sam(sgd(0.1, 0.8), ascent(0.5, 0.7), 3, opaque_mode=True),
        lambda: papers.sam(Momentum(0.1, 0.8), 0.5, climbs=2, momentum=0.7),
    ),
    "schedule_free": Case(
        lambda: gradtx.schedule_free(
            gradtx.rmsprop(warmed(0.1, EARLY_WARM_UP), 0.8, 1e-3, eps_in_sqrt=False),
            warmed(0.1, EARLY_WARM_UP),
            0.8,
            1.0,
        ),
        "ScheduleFreeWrapper",
    ),
    "mechanize": Case(
        lambda: gradtx.mechanize(sgd(0.5, 0.5), 0.3, s_init=0.01),
        lambda: papers.mechanic(Momentum(0.5, 0.5), 0.3, 0.01),
    ),
    "mechanize defaults": Case(
        lambda: gradtx.mechanize(sgd(1.0)), lambda: papers.mechanic(Momentum(1, 0), 0.01, 1e-6)
    ),
    "cautious": Case(
        lambda: chain(
            gradtx.cautious(gradtx.scale_by_adam(**ADAM)),
            gradtx.add_decayed_weights(0.1),
            sgd(RATE),
        ),
        "AdamW cautious",
    ),
    "graft": Case(
        lambda: gradtx.graft(gradtx.scale_by_rss(), sgd(0.1, 0.8)),
        lambda: papers.graft(root_of_sum(), Momentum(0.1, 0.8)),
    ),
    "adapt_learning_rate": Case(
        lambda: gradtx.adapt_learning_rate(gradtx.scale_by_adam(), 0.1, 1e-4, normalized=False),
        lambda: papers.hypergradient(AdamDirection(), 0.1, 1e-4),
    ),
    "adapt_learning_rate normalized": Case(
        lambda: gradtx.adapt_learning_rate(gradtx.identity(), 0.1, 0.3),
        lambda: papers.hypergradient(lambda g: g, 0.1, 0.3, normalized=True),
    ),
    "adapt_learning_rate per leaf": Case(
        lambda: gradtx.adapt_learning_rate(gradtx.identity(), 0.1, 0.3, per_leaf=True),
        lambda: papers.hypergradient(lambda g: g, 0.1, 0.3, normalized=True, per_leaf=True),
    ),
    "MultiSteps": Case(
        lambda: gradtx.MultiSteps(sgd(0.1, 0.8), 3),
        lambda: papers.accumulated(Momentum(0.1, 0.8), [3] * 8, np.mean),
    ),
    "MultiSteps sums of changing lengths": Case(
        lambda: gradtx.MultiSteps(sgd(0.1, 0.8), table([1, 4, 2, 5, 6]), use_grad_mean=False),
        lambda: papers.accumulated(Momentum(0.1, 0.8), [1, 4, 2, 5, 6, 6], np.sum),
    ),
    "apply_every": Case(
        lambda: chain(gradtx.apply_every(3), sgd(0.1)),
        lambda: papers.accumulated(Momentum(0.1, 0), [3] * 8, np.sum),
    ),
    # torch's patience is the number of bad losses that it lets pass, so it is one lower.
    "reduce_on_plateau": on_plateau("ReduceLROnPlateau", patience=2, rtol=0.01),
    "reduce_on_plateau cooldown": on_plateau(
        "ReduceLROnPlateau cooldown", patience=1, cooldown=2, min_scale=0.1
    ),
    "reduce_on_plateau means": on_plateau(
        "ReduceLROnPlateau means", patience=1, accumulation_size=3
    ),
    "reduce_on_plateau negative": on_plateau(
        "ReduceLROnPlateau negative", LOSSES - 10, patience=3, rtol=0.0, atol=0.1
    ),
    # torch's relative threshold has the wrong sign below 0. On these losses both kinds act alike.
    "reduce_on_plateau negative, relative": on_plateau(
        "ReduceLROnPlateau negative", LOSSES - 10, patience=3, rtol=0.01
    ),
    # SciPy refuses a trial that meets both conditions if an earlier one had a lower loss, and
    # gradtx takes it. These runs have no such trial.
    "scale_by_zoom_linesearch narrowing": zoom(3.0, 1e-4, 0.1),
    "scale_by_zoom_linesearch widening": zoom(0.02, 0.1, 0.5),
    "scale_by_backtracking_linesearch": Case(
        lambda: chain(sgd(1.0), gradtx.scale_by_backtracking_linesearch(30, 0.4, 0.6, 2.0, 1.5)),
        lambda: searches.steepest(1, searches.armijo(0.4, 0.6, 2, 1.5)),
        steady=True,
    ),
    "scale_by_distance_over_gradients": Case(
        lambda: chain(gradtx.scale_by_distance_over_gradients(0.05, 1e-3), sgd(1.0)), "LDoG"
    ),
    "trace dampening": Case(
        lambda: chain(gradtx.trace(0.8, dampening=0.3), sgd(RATE)), "SGD dampening"
    ),
    "ema": Case(lambda: chain(gradtx.ema(0.8), sgd(0.1)), lambda: papers.averaged(0.1, 0.8, True)),
    "ema biased": Case(
        lambda: chain(gradtx.ema(0.8, False), sgd(0.1)), lambda: papers.averaged(0.1, 0.8, False)
    ),
    "average_params": Case(
        lambda: chain(sgd(0.1), gradtx.average_params(0.8)),
        lambda: averages(0.8),
        read=lambda state, _: state.average,
    ),
    "average_params uniform": Case(
        lambda: chain(sgd(0.1), gradtx.average_params()),
        lambda: averages(1.0),
        read=lambda state, _: state.average,
    ),
    "clip": Case(lambda: chain(gradtx.clip(0.7), sgd(0.1)), "clip_grad_value_"),
    # Pascanu et al., 2013. torch adds 1e-6 to the norm.
    "clip_by_global_norm": link(
        lambda: gradtx.clip_by_global_norm(7.0), lambda g, *_: g / max(1, norm(g) / 7)
    ),
    "clip_by_block_rms": link(
        lambda: gradtx.clip_by_block_rms(1.2),
        lambda g, *_: by_leaf(lambda g: g / max(1, rms(g) / 1.2), g),
    ),
    "adaptive_grad_clip": unitwise((4, 6), 0),
    "adaptive_grad_clip three axes": unitwise((2, 3, 4), 0),
    "adaptive_grad_clip convolution": unitwise((2, 2, 2, 3), (0, 1, 2)),
    "centralize": Case(
        lambda: chain(gradtx.centralize(), sgd(0.1)),
        lambda: papers.centralized((2, 3, 4), (1, 2)),
        (2, 3, 4),
    ),
    "centralize outputs last": Case(
        lambda: chain(gradtx.centralize(output_axis=-1), sgd(0.1)),
        lambda: papers.centralized((2, 3, 4), (0, 1)),
        (2, 3, 4),
    ),
    "normalize": link(gradtx.normalize, lambda g, *_: papers.unit(g)),
    "normalize_by_update_norm": link(
        lambda: gradtx.normalize_by_update_norm(2.0, 0.1), lambda g, *_: 2 * g / (norm(g) + 0.1)
    ),
    "scale_by_param_block_norm": link(
        lambda: chain(gradtx.scale_by_param_block_norm(0.1), gradtx.scale(0.1)),
        lambda g, x, t: 0.1 * g * np.maximum(by_leaf(norm, x), 0.1),
    ),
    "keep_params_nonnegative": Case(
        lambda: chain(sgd(0.1), gradtx.keep_params_nonnegative()),
        lambda: descent(lambda g, x, t: x - np.maximum(x - 0.1 * g, 0), 1),
    ),
    "scale": link(lambda: gradtx.scale(0.3), lambda g, *_: 0.3 * g),
    "scale_by_schedule": link(
        lambda: gradtx.scale_by_schedule(warmed(2.0)), lambda g, x, t: 2 * WARM_UP[t] * g
    ),
    "scale_by_learning_rate": Case(lambda: gradtx.scale_by_learning_rate(RATE), "SGD"),
    "stateless": link(
        lambda: gradtx.stateless(lambda g, p: jax.tree.map(jnp.subtract, g, p)),
        lambda g, x, t: g - x,
    ),
    "zero_nans": link(
        lambda: chain(spoiled(), gradtx.zero_nans()), lambda g, *_: np.where(abs(g) > 8, 0, g)
    ),
    "apply_if_finite": Case(
        lambda: chain(spoiled(), gradtx.apply_if_finite(sgd(0.1, 0.8), 100)),
        lambda: momentum_when(lambda g, t: abs(g).max() <= 8, 0),
    ),
    "conditionally_mask": Case(
        lambda: gradtx.conditionally_mask(sgd(0.1, 0.8), not_third),
        lambda: momentum_when(lambda g, t: not_third(t), 0),
    ),
    "conditionally_transform": Case(
        lambda: chain(gradtx.conditionally_transform(gradtx.trace(0.8), not_third), sgd(0.1)),
        lambda: momentum_when(lambda g, t: not_third(t), 1),
    ),
    "partition": partitioned(gradtx.partition),
    "multi_transform": partitioned(gradtx.multi_transform),
    "masked": link(lambda: gradtx.masked(gradtx.set_to_zero(), ONLY_W), lambda g, *_: g * ~IN_W),
    "freeze": link(
        lambda: chain(gradtx.freeze(ONLY_W), gradtx.add_decayed_weights(0.1)),
        lambda g, x, t: (g + 0.1 * x) * ~IN_W,
    ),
    "selective_transform": Case(
        lambda: gradtx.selective_transform(sgd(0.1), freeze_mask=ONLY_W),
        lambda: descent(lambda g, *_: g * ~IN_W),
    ),
    "chain": unchanged(lambda tx: chain(gradtx.identity(), tx)),
    "named_chain": unchanged(lambda tx: gradtx.named_chain(("a", gradtx.identity()), ("b", tx))),
    "flatten": unchanged(gradtx.flatten),
    "count_per_leaf": unchanged(gradtx.count_per_leaf),
    "with_extra_args_support": unchanged(gradtx.with_extra_args_support),
    "monitor": unchanged(lambda tx: chain(gradtx.monitor({"norm": gradtx.global_norm}), tx)),
    "snapshot": unchanged(lambda tx: chain(gradtx.snapshot("norm", gradtx.global_norm), tx)),
}
