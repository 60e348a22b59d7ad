"""Evolution strategies: gradients of a smoothed objective, for runs that are chaotic."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.core.module.fields import Range
from gradtx.meta.adjoint import Adjoint
from gradtx.meta.inputs import as_integer, as_loss, check_options, strongly_typed
from gradtx.meta.learned import Learned
from gradtx.meta.problem import Problem, Unrolled
from gradtx.meta.step import Run
from gradtx.meta.sweep import plain_scan
from gradtx.meta.training_step import Carry
from gradtx.pytrees import PyTree, flatten

_OPTIONS = (
    *("noise_key", "sigma", "pairs", "pairs_at_once", "outer_loss", "hyper", "max_loss"),
    *("steps", "state", "key", "has_aux", "model_state"),
)


class Particles(NamedTuple):
    """The perturbed runs of `persistent_es`, with the pairs on axis 0."""

    runs: Carry
    """Axis 1 has the two runs of a pair."""
    noise: list[Array]
    """For each learned leaf, the sum of ε/σ over the windows so far."""


class Estimate(NamedTuple):
    """What an evolution strategy returns.

    Args:
        value: The mean objective of the perturbed runs.
        grad: The estimated gradient: a tree like `tx`, like `hyper`, or like the pair if both are
            learned.
        standard_error: The standard error of each of its elements.
        particles: The perturbed runs, for the next call of `persistent_es`.
        diverged: The number of runs that diverged. Their pairs are left out of the other fields,
            which are NaN if no pair remains.
    """

    value: Array
    grad: Any
    standard_error: Any
    particles: Particles | None
    diverged: Array


def antithetic_es(
    loss_fn: Callable[..., Any], tx: Any, params: PyTree, batches: PyTree = None, **options: Any
) -> Estimate:
    """Estimates the gradient with respect to `tx` or `hyper` from pairs of perturbed runs.

        gradient ≈ the mean of ε·(objective(tx + σ·ε) − objective(tx − σ·ε)) / 2σ

    Args:
        tx: The optimizer. If it comes from `learnable`, it is perturbed.
        **options: Those of `persistent_es`.

    Returns:
        An `Estimate`.

    Examples:
        >>> estimate = gradtx.meta.antithetic_es(
        ...     lambda p, _: p**2, gradtx.meta.learnable(gradtx.sgd(0.1), "learning_rate"), 1.0,
        ...     steps=5, noise_key=jax.random.key(0),
        ... )
        >>> bool(estimate.grad.free["learning_rate"][0] < 0)
        True

    References:
        Salimans et al., 2017, https://arxiv.org/abs/1703.03864
    """
    check_options("antithetic_es", options, _OPTIONS)
    estimate = _estimate("antithetic_es", loss_fn, tx, params, batches, None, **options)
    return estimate._replace(particles=None)


def persistent_es(
    loss_fn: Callable[..., Any],
    tx: Any,
    params: PyTree,
    batches: PyTree = None,
    *,
    particles: Particles | None = None,
    **options: Any,
) -> Estimate:
    """Estimates the gradient of one window's loss in a longer run.

    Each pair of runs lives on from window to window and remembers its perturbations. So `tx` can be
    updated after each window, without the bias of truncation.

    Args:
        tx: The optimizer. If it comes from `learnable`, it is perturbed.
        params: Where the runs start if there are no `particles`.
        particles: Those of the previous window's estimate.
        **options: `steps`, `state`, `key`, `has_aux` and `model_state` as for `unroll`, and these.
            `noise_key`: A PRNG key for the perturbations. It must be a new one at each call.
            `sigma`: Their standard deviation. Default 0.1.
            `pairs`: How many pairs of runs. Default 32.
            `pairs_at_once`: How many are computed together, to bound memory. Default all.
            `outer_loss`: A function of one run's `Unrolled`. Default the sum of its losses.
            `hyper`: Any pytree of floats to perturb, which `loss_fn` gets as its last argument.
            `max_loss`: A run has diverged if its outer loss is above this, or is not finite.

    Returns:
        An `Estimate`.

    References:
        Vicol et al., 2021, https://arxiv.org/abs/2112.13835
    """
    check_options("persistent_es", options, _OPTIONS)
    return _estimate("persistent_es", loss_fn, tx, params, batches, particles, **options)


def _estimate(
    name: str,
    loss_fn: Callable[..., Any],
    tx: Any,
    params: PyTree,
    batches: PyTree,
    particles: Particles | None,
    *,
    noise_key: Array | None = None,
    sigma: Any = 0.1,
    pairs: int | None = None,
    pairs_at_once: int | None = None,
    outer_loss: Callable[[Unrolled], Array] | None = None,
    hyper: PyTree = None,
    max_loss: Any = math.inf,
    **problem_options: Any,
) -> Estimate:
    learned = Learned(name, "perturb", tx, hyper, outer_loss)
    objective = outer_loss or (lambda result: result.losses.sum())
    if noise_key is None:
        raise TypeError(f"{name}: pass a PRNG key for the perturbations as noise_key.")
    problem = Problem(name, loss_fn, tx, params, batches, hyper=learned.hyper, **problem_options)
    leaves, treedef = flatten(learned.tree)
    try:
        Range(at_least=math.ulp(0)).check(sigma)
    except ValueError:
        raise ValueError(f"{name}: sigma must be positive and finite, got {sigma}.") from None
    held = None if particles is None else len(particles.noise[0])
    pairs = as_integer((held or 32) if pairs is None else pairs, f"{name}: pairs", at_least=2)
    if held not in (None, pairs):
        raise ValueError(f"{name}: pairs is {pairs}, but the particles are {held} pairs.")
    if pairs_at_once is not None:
        pairs_at_once = as_integer(pairs_at_once, f"{name}: pairs_at_once", at_least=1)
    center = [strongly_typed(x) for x in leaves]

    def run(sign: Array, noise: list[Array], start: Carry | None) -> tuple[Array, Carry]:
        moved = [x + (sign * sigma * e).astype(x.dtype) for x, e in zip(center, noise, strict=True)]
        tx, hyper = learned.parts(treedef.unflatten(moved))
        perturbed = Run(problem.step_with(tx, hyper), start or problem.start_with(tx), problem.data)
        end, reports = plain_scan(problem.steps, Adjoint(), perturbed)
        return as_loss(objective(problem.result(end, reports)), f"{name}: outer_loss"), end

    def pair(given: tuple[Array, Particles | None]) -> tuple[Array, list[Array], Particles]:
        key, old = given
        keys = jax.random.split(key, len(center))
        noise = [jax.random.normal(k, x.shape, x.dtype) for k, x in zip(keys, center, strict=True)]
        both = jax.vmap(run, (0, None, None if old is None else 0))
        values, runs = both(jnp.array([1.0, -1.0]), noise, old and old.runs)
        total = [e / sigma + (old.noise[i] if old else 0) for i, e in enumerate(noise)]
        slope = (values[0] - values[1]) / 2
        return values, [slope.astype(e.dtype) * e for e in total], Particles(runs, total)

    lanes = jax.random.split(noise_key, pairs), particles
    values, samples, particles = lax.map(pair, lanes, batch_size=pairs_at_once or pairs)
    is_sound = jnp.isfinite(values) & (values <= max_loss)

    def kept(x: Array) -> Array:
        return jnp.expand_dims(is_sound.all(1), tuple(range(1, x.ndim)))

    grad = treedef.unflatten(x.mean(0, where=kept(x)) for x in samples)
    error = treedef.unflatten(
        x.std(0, ddof=1, where=kept(x)) / kept(x).sum().astype(x.dtype) ** 0.5 for x in samples
    )
    return Estimate(values.mean(where=kept(values)), grad, error, particles, (~is_sound).sum())
