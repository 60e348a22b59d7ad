"""Variants of Adam's scaling that change how the moments are gathered."""

from collections.abc import Callable
from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx.core.leaf import Leaf
from gradtx.core.module.base import static
from gradtx.core.module.fields import as_dtype, decay_rate, hyper
from gradtx.core.module.hyper import Hyper
from gradtx.core.rule import Rule
from gradtx.core.storage.slots import Slot
from gradtx.numerics import abs_sq, limit, normalize, safe_divide, safe_sqrt, zero_where


class scale_by_adamax(Rule):
    """Adamax's scaling (Kingma and Ba, 2015): u ← max(b2·u, |g| + ε). Outputs m̂/u."""

    b1: Hyper = decay_rate(0.9)
    b2: Hyper = decay_rate(0.999)
    eps: Hyper = hyper(1e-8, at_least=0)

    returns = "direction"
    supports_sparse = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(), "nu": Slot(real=True)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        nu = jnp.maximum(self.b2.value * leaf.nu, abs(g) + self.eps)
        return {"mu": self.b1.average(leaf.mu, g), "nu": nu}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return safe_divide(self.b1.debias(leaf.mu), leaf.nu)


class scale_by_belief(Rule):
    """AdaBelief's scaling (Zhuang et al., 2020): outputs m̂/(√ŝ + ε).

    s is the moving average of |g − m|², and gains `eps_root` at each step.
    """

    b1: Hyper = decay_rate(0.9)
    b2: Hyper = decay_rate(0.999)
    eps: Hyper = hyper(1e-16, at_least=0)
    eps_root: Hyper = hyper(1e-16, at_least=0)
    _: KW_ONLY
    nesterov: bool = static(False)

    returns = "direction"
    supports_sparse = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(), "nu": Slot(real=True)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        mu = self.b1.average(leaf.mu, g)
        gain = self.b2.rate * abs_sq(g - mu) + self.eps_root
        return {"mu": mu, "nu": self.b2.value * leaf.nu + gain}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        mu = self.b1.look_ahead(leaf.mu, g) if self.nesterov else self.b1.debias(leaf.mu)
        return normalize(mu, self.b2.debias(leaf.nu), self.eps)


class scale_by_yogi(Rule):
    """Yogi's scaling (Zaheer et al., 2018): Adam's, with v ← v − (1 − b2)·sign(v − |g|²)·|g|²."""

    b1: Hyper = decay_rate(0.9)
    b2: Hyper = decay_rate(0.999)
    eps: Hyper = hyper(1e-3, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    initial_accumulator_value: Hyper = hyper(1e-6, at_least=0)

    returns = "direction"
    supports_sparse = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(), "nu": Slot(self.initial_accumulator_value, real=True)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        nu = leaf.nu - self.b2.rate * jnp.sign(leaf.nu - abs_sq(g)) * abs_sq(g)
        return {"mu": self.b1.average(leaf.mu, g), "nu": nu}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return normalize(self.b1.debias(leaf.mu), self.b2.debias(leaf.nu) + self.eps_root, self.eps)


class scale_by_adan(Rule):
    """Adan's scaling (Xie et al., 2022): outputs (m̂ + b2·v̂)/(√(n̂ + eps_root) + ε).

    With d the change of the gradient, m, v and n are the averages of g, d and |g + b2·d|².
    The decays are those of the authors' code, which are 1 minus the paper's.
    """

    b1: Hyper = decay_rate(0.98)
    b2: Hyper = decay_rate(0.92)
    b3: Hyper = decay_rate(0.99)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)

    returns = "direction"
    supports_sparse = True

    def slots(self) -> dict[str, Slot]:
        return {"m": Slot(), "v": Slot(), "n": Slot(real=True), "g": Slot()}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        change = zero_where(leaf.step == 1, g - leaf.g)
        v = self.b2.average(leaf.v, change)
        n = self.b3.average(leaf.n, abs_sq(g + self.b2.value * change))
        return {"m": self.b1.average(leaf.m, g), "v": v, "n": n, "g": g}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        mean = self.b1.debias(leaf.m) + self.b2.value * self.b2.debias(leaf.v)
        return normalize(mean, self.b3.debias(leaf.n) + self.eps_root, self.eps)


class scale_by_ademamix(Rule):
    """AdEMAMix's scaling (Pagliardini et al., 2024): Adam's, with m̂ + α·m₂ in the place of m̂.

    m₂ is a slow average of the gradient, with the decay b3. α and b3 are often given warm-ups.
    """

    b1: Hyper = decay_rate(0.9)
    b2: Hyper = decay_rate(0.999)
    b3: Hyper = decay_rate(0.9999)
    alpha: Hyper = hyper(6.0, at_least=0)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    mu_dtype: DTypeLike | None = static(None, convert=as_dtype)

    returns = "direction"
    supports_sparse = True

    def slots(self) -> dict[str, Slot]:
        # The slow averages would stall in 16 bits.
        return {"m1": Slot(dtype=self.mu_dtype), "m2": Slot(), "nu": Slot(real=True)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        m1, m2 = self.b1.average(leaf.m1, g), self.b3.average(leaf.m2, g)
        return {"m1": m1, "m2": m2, "nu": self.b2.average(leaf.nu, abs_sq(g))}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        mean = self.b1.debias(leaf.m1) + self.alpha * leaf.m2
        return normalize(mean, self.b2.debias(leaf.nu) + self.eps_root, self.eps)


def fourth_root(count: Array) -> Array:
    """ADOPT's default bound on a normalized gradient."""
    return count**0.25


class scale_by_adopt(Rule):
    """ADOPT's scaling (Taniguchi et al., 2024): outputs the moving average of g/max(√v, ε).

    v is that of |g|² up to the step before, so the first step only measures, and outputs 0.
    `use_clipping` bounds the quotient by `clip_value_fn` of the number of earlier updates.
    """

    b1: Hyper = decay_rate(0.9)
    b2: Hyper = decay_rate(0.9999)
    eps: Hyper = hyper(1e-6, at_least=0)
    mu_dtype: DTypeLike | None = static(None, convert=as_dtype)
    _: KW_ONLY
    nesterov: bool = static(False)
    use_clipping: bool = static(True)
    clip_value_fn: Callable[[Array], Array] = static(fourth_root)

    returns = "direction"
    supports_sparse = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype), "nu": Slot(real=True)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        first = leaf.step == 1
        scaled = zero_where(first, safe_divide(g, jnp.maximum(safe_sqrt(leaf.nu), self.eps)))
        scaled = limit(scaled, self.clip_value_fn(leaf.time - 1)) if self.use_clipping else scaled
        mu = self.b1.average(leaf.mu, scaled)
        nu = jnp.where(first, abs_sq(g), self.b2.average(leaf.nu, abs_sq(g)))
        return {"mu": mu, "nu": nu} | ({"scaled": scaled} if self.nesterov else {})

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return self.b1.average(leaf.mu, leaf.scaled) if self.nesterov else leaf.mu
