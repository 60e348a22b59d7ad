"""Rules that keep only the gradient's sign. That of a complex number is its phase."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx.core.leaf import Leaf
from gradtx.core.module.base import static
from gradtx.core.module.fields import as_dtype, choice, decay_rate, hyper
from gradtx.core.module.hyper import Hyper
from gradtx.core.rule import Rule
from gradtx.core.storage.slots import Slot
from gradtx.numerics import limit, sign
from gradtx.rules.scaling import ASCENT_HINT


class scale_by_sign(Rule):
    """sign(g) (Bernstein et al., 2018)."""

    returns = "direction"
    supports_sparse = True

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return sign(g)


class scale_by_lion(Rule):
    """Lion's scaling (Chen et al., 2023): outputs sign(c), where c = b1·m + (1 − b1)·g.

    m is the gradient's moving average with the decay b2, up to the step before. `mode="smooth"`
    outputs tanh(smooth_beta·c), and `"refined"` clips c to ±1.
    """

    b1: Hyper = decay_rate(0.9)
    b2: Hyper = decay_rate(0.99, at_least=1e-3, below=1)
    mu_dtype: DTypeLike | None = static(None, convert=as_dtype)
    _: KW_ONLY
    mode: str = choice("hard", "smooth", "refined")
    smooth_beta: Hyper = hyper(1.0, at_least=0)

    returns = "direction"
    supports_sparse = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        return {"mu": self.b2.average(leaf.mu, g)}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        # The old m is gone, and this is c in terms of the new one. It is why b2 cannot be 0.
        mixed = leaf.mu + (self.b1.rate - self.b2.rate) / self.b2.value * (g - leaf.mu)
        if self.mode == "smooth":
            return jnp.tanh(self.smooth_beta * mixed)
        return sign(mixed) if self.mode == "hard" else limit(mixed, jnp.ones_like(self.smooth_beta))


class scale_by_rprop(Rule):
    """Rprop's steps (Riedmiller and Braun, 1993): sign(g) times a size for each element.

    The size starts at `learning_rate`. It grows by `eta_plus` while the sign holds; when the sign
    flips it shrinks by `eta_minus`, and the element sits that step out, as in torch. `delayed`
    reproduces optax, where each step comes out one call late.
    """

    learning_rate: Hyper = hyper(at_least=0, hint=ASCENT_HINT)
    eta_minus: Hyper = hyper(0.5, at_least=0, at_most=1)
    eta_plus: Hyper = hyper(1.2, at_least=1)
    min_step_size: Hyper = hyper(1e-6, at_least=0)
    max_step_size: Hyper = hyper(50.0, at_least=0, infinite=True)
    _: KW_ONLY
    delayed: bool = static(False)

    supports_sparse = True
    returns = "step"

    @property
    def flips_sign(self) -> bool | None:
        return False

    def slots(self) -> dict[str, Slot]:
        return {"step_sizes": Slot(self.learning_rate, real=True), "prev_updates": Slot()}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        agreement = (sign(g) * sign(leaf.prev_updates).conj()).real
        old = jnp.where(leaf.step == 1, self.learning_rate, leaf.step_sizes)
        grown = self.bounded(jnp.where(agreement > 0, self.eta_plus, 1) * old)
        if self.delayed:
            grown = jnp.where(agreement == 0, old, grown)
        step = jnp.where(agreement < 0, 0, grown * sign(g))
        # Reading the size off the new step leaves the old step with one reader, so both slots can
        # be overwritten. An element that has a gradient and makes no step has flipped.
        idle = old if self.delayed else self.bounded(old)
        resting = jnp.where(abs(g) > 0, self.bounded(self.eta_minus * old), idle)
        new = {"step_sizes": jnp.where(abs(step) > 0, abs(step), resting), "prev_updates": step}
        late = {"late": jnp.where(agreement < 0, 0, leaf.prev_updates)}
        return new | late if self.delayed else new

    def bounded(self, size: Array) -> Array:
        return jnp.clip(size, self.min_step_size, self.max_step_size)

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return leaf.late if self.delayed else leaf.prev_updates
