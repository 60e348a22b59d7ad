"""Adam's scaling, and those that read its two moments in other ways."""

import dataclasses
from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx.core.leaf import Leaf
from gradtx.core.module.base import static
from gradtx.core.module.fields import as_dtype, decay_rate, hyper
from gradtx.core.module.hyper import Decay
from gradtx.core.rule import Rule
from gradtx.core.storage.slots import Slot
from gradtx.numerics import abs_sq, normalize, safe_divide, safe_sqrt
from gradtx.typing import Hyper


class _TwoMoments(Rule):
    b1: Hyper = decay_rate(0.9)
    b2: Hyper = decay_rate(0.999)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    mu_dtype: DTypeLike | None = static(None, convert=as_dtype)
    _: KW_ONLY
    eps_before_debias: bool = static(False)

    returns = "direction"
    supports_sparse = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype), "nu": Slot(real=True)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        return {"mu": self.b1.average(leaf.mu, g), "nu": self.b2.average(leaf.nu, abs_sq(g))}

    def divide(self, mu: Array, nu: Array) -> Array:
        eps = self.eps / jnp.sqrt(self.b2.weight) if self.eps_before_debias else self.eps
        return normalize(mu, nu + self.eps_root, eps)


class scale_by_adam(_TwoMoments):
    """Adam's direction, without the learning rate.

        m ← b1·m + (1 − b1)·g,   v ← b2·v + (1 − b2)·|g|²
        output = m̂ / (√(v̂ + eps_root) + eps)

    Meta-gradients are finite without `eps_root`.

    References:
        Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980
    """

    _: KW_ONLY
    nesterov: bool = static(False)

    def direction(self, g: Array, leaf: Leaf) -> Array:
        nu = self.b2.debias(leaf.nu)
        if self.nesterov:
            return self.divide(self.b1.look_ahead(leaf.mu, g), nu)
        return self.b1.debias(self.divide(leaf.mu, nu))


class scale_by_amsgrad(_TwoMoments):
    """AMSGrad's direction: Adam's, with the largest second moment so far.

        u ← max(u, v̂)
        output = m̂ / (√(u + eps_root) + eps)

    Args:
        max_before_debias: Whether to keep the largest v and debias that, as torch does.

    References:
        Reddi et al., 2018, https://openreview.net/forum?id=ryQu7f-RZ
    """

    bias_correction_mu: bool = static(True)
    bias_correction_nu: bool = static(True)
    _: KW_ONLY
    max_before_debias: bool = static(False)

    def slots(self) -> dict[str, Slot]:
        return super().slots() | {"nu_max": Slot(real=True)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        moments = super().accumulate(g, leaf)
        nu = moments["nu"]
        if self.bias_correction_nu and not self.max_before_debias:
            nu = self.b2.debias(nu)
        return moments | {"nu_max": jnp.maximum(leaf.nu_max, nu)}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        mu = self.b1.debias(leaf.mu) if self.bias_correction_mu else leaf.mu
        late = self.bias_correction_nu and self.max_before_debias
        return self.divide(mu, self.b2.debias(leaf.nu_max) if late else leaf.nu_max)


class scale_by_radam(scale_by_adam):
    """RAdam's direction: Adam's, damped while v rests on few gradients.

        ρ∞ = 2/(1 − b2) − 1,   ρ = ρ∞ − 2·t·b2ᵗ/(1 − b2ᵗ)
        r = √((ρ − 4)·(ρ − 2)·ρ∞ / ((ρ∞ − 4)·(ρ∞ − 2)·ρ))
        output = r·m̂ / (√(v̂ + eps_root) + eps) once ρ ≥ threshold,   and m̂ before that

    Args:
        threshold: The ρ at which the adaptive step starts. It is at least 4.

    References:
        Liu et al., 2020, https://arxiv.org/abs/1908.03265
    """

    mu_dtype: DTypeLike | None = dataclasses.field(
        default=None, init=False, metadata=static().metadata
    )
    threshold: Hyper = hyper(5.0, at_least=4)

    def direction(self, g: Array, leaf: Leaf) -> Array:
        longest, length = 2 / self.b2.rate - 1, _average_length(self.b2, leaf.time)
        ready = length >= self.threshold
        # Before that, the quotients may be 0/0 or negative.
        length, longest = jnp.where(ready, length, 5), jnp.where(ready, longest, 5)
        shares = safe_divide(length - 4, longest - 4) * (length - 2) / (longest - 2)
        damped = safe_sqrt(shares * longest / length) * super().direction(g, leaf)
        mean = self.b1.look_ahead(leaf.mu, g) if self.nesterov else self.b1.debias(leaf.mu)
        return jnp.where(ready, damped, mean)


def _average_length(decay: Decay, t: Array) -> Array:
    """ρ = (1 + β)/(1 − β) − 2·t·βᵗ/(1 − βᵗ). Its terms cancel early on, so a series takes over."""

    def regular_part(x: Array) -> Array:  # of 1/(eˣ − 1) − 1/x + 1/2
        return x * jnp.polyval(jnp.array(_BERNOULLI, x.dtype), x * x)

    early = decay.rate * t < 0.2
    a = -jnp.log1p(-jnp.where(early, decay.rate, 0))
    by_series = t + 2 * regular_part(a) - 2 * t * regular_part(a * t)
    return jnp.where(early, by_series, 2 / decay.rate - 1 - 2 * t * (1 / decay.weight - 1))


_BERNOULLI = 1 / 47900160, -1 / 1209600, 1 / 30240, -1 / 720, 1 / 12


class scale_by_nadam(_TwoMoments):
    """NAdam's scaling with Dozat's momentum schedule, μₜ = b1·(1 − 0.96^(t·momentum_decay)/2)."""

    _: KW_ONLY
    momentum_decay: Hyper = hyper(4e-3, at_least=0)

    def slots(self) -> dict[str, Slot]:
        return super().slots() | {"mu_product": Slot(1.0, real=True, like=jnp.sum)}

    def momentum(self, t: Array) -> Array:
        return self.b1.value * (1 - 0.96 ** (t * self.momentum_decay) / 2)

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        product = leaf.mu_product * self.momentum(leaf.time)
        return super().accumulate(g, leaf) | {"mu_product": product}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        now, later = self.momentum(leaf.time), self.momentum(leaf.time + 1)
        mu = (1 - now) / (1 - leaf.mu_product) * g + later / (1 - leaf.mu_product * later) * leaf.mu
        return self.divide(mu, self.b2.debias(leaf.nu))
