"""Adam's scaling and AMSGrad's."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx.core.hyper import Hyper, decay_rate, hyper
from gradtx.core.leaves import as_dtype
from gradtx.core.module import static
from gradtx.core.rule import Leaf, Rule, Slot
from gradtx.numerics import abs_sq, normalize


class _TwoMoments(Rule):
    b1: Hyper = decay_rate(0.9)
    b2: Hyper = decay_rate(0.999)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    mu_dtype: DTypeLike | None = static(None, convert=as_dtype)
    _: KW_ONLY
    eps_before_debias: bool = static(False)

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype), "nu": Slot(real=True)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        return {"mu": self.b1.average(leaf.mu, g), "nu": self.b2.average(leaf.nu, abs_sq(g))}

    def divide(self, mu: Array, nu: Array) -> Array:
        eps = self.eps / jnp.sqrt(self.b2.weight) if self.eps_before_debias else self.eps
        return normalize(mu, nu + self.eps_root, eps)


class scale_by_adam(_TwoMoments):
    """Adam's scaling (Kingma and Ba, 2015): outputs m̂/(√(v̂ + eps_root) + ε).

    m and v are moving averages of g and |g|², and a hat marks division by 1 − βᵗ. Meta-gradients
    need no `eps_root`. `nesterov` looks one step ahead in m (Dozat, 2016). `eps_before_debias`
    adds ε to √v and not to √v̂, as early libtorch does.
    """

    _: KW_ONLY
    nesterov: bool = static(False)

    def direction(self, g: Array, leaf: Leaf) -> Array:
        if self.nesterov:
            next_weight = self.b1.weight + self.b1.rate * (1 - self.b1.weight)
            mu = self.b1.average(leaf.mu * (1 / next_weight), self.b1.debias(g))
        else:
            mu = self.b1.debias(leaf.mu)
        return self.divide(mu, self.b2.debias(leaf.nu))


class scale_by_amsgrad(_TwoMoments):
    """AMSGrad's scaling (Reddi et al., 2018): Adam's, with the largest v̂ so far in the place of v̂.

    `max_before_debias` keeps the largest v and corrects that, as torch does.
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
