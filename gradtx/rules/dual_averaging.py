"""Steps that are measured from the starting point."""

import jax.numpy as jnp
from jax import Array

from gradtx.core.leaf import Leaf
from gradtx.core.module.base import required
from gradtx.core.module.fields import decay_rate, hyper
from gradtx.core.rule import Rule
from gradtx.core.storage.slots import Slot
from gradtx.numerics import abs_sq, is_zero, safe_divide, zero_where
from gradtx.rules.scaling import ASCENT_HINT
from gradtx.typing import Hyper


class scale_by_madgrad(Rule):
    """MADGRAD's whole step, learning rate included.

        s ← s + λ·g,   v ← v + λ·|g|²,   λ = (learning_rate + eps)·√t, or 0 at a learning rate of 0
        output = (1 − momentum)·(p₀ − s / (∛v + eps) − p)

    References:
        Defazio and Jelassi, 2022, https://arxiv.org/abs/2101.11075
    """

    learning_rate: Hyper = required(hyper(at_least=0, hint=ASCENT_HINT))
    momentum: Hyper = decay_rate(0.9)
    eps: Hyper = hyper(1e-6, at_least=0)

    decays = False
    needs_params = True
    exact_params = True
    returns = "step"

    def slots(self) -> dict[str, Slot]:
        return {
            "grad_sum_sq": Slot(real=True),
            "s": Slot(exact=True),
            "x0": Slot(lambda param: param),
        }

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        rate = jnp.where(self.learning_rate == 0, 0, self.learning_rate + self.eps)
        weight = rate * jnp.sqrt(leaf.time)
        squares = leaf.grad_sum_sq + weight * abs_sq(g)
        return {"grad_sum_sq": squares, "s": leaf.s + weight * g, "x0": leaf.x0}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        empty = is_zero(leaf.grad_sum_sq)
        root = zero_where(empty, jnp.exp(jnp.log(jnp.where(empty, 1, leaf.grad_sum_sq)) / 3))
        return self.momentum.rate * (leaf.x0 - leaf.param - safe_divide(leaf.s, root + self.eps))
