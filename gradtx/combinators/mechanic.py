"""A learned scale for any optimizer's steps."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradtx.core.leaf import Leaf
from gradtx.core.module.base import data
from gradtx.core.module.fields import hyper, integer
from gradtx.core.module.hyper import Hyper
from gradtx.core.rule import Rule
from gradtx.core.storage.slots import Slot
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.numerics import normalize, safe_divide, safe_sqrt
from gradtx.tree import vdot


class mechanize(Rule):
    """Mechanic (Cutkosky et al., 2023): the params are x₀ + s·Σ(steps of `base_optimizer`).

    s is learned by coin betting, as the sum of `num_betas` bets with the memories 0.9, 0.99, and so
    on. It starts near `s_init`. `weight_decay` is a small penalty in that bet, not on the params.
    """

    base_optimizer: GradientTransformation = data(convert=as_transformation)
    weight_decay: Hyper = hyper(1e-2, at_least=0)
    eps: Hyper = hyper(1e-8, at_least=0)
    s_init: Hyper = hyper(1e-6, at_least=0)
    num_betas: int = integer(6)

    needs_params = True
    exact_params = True
    returns = "step"
    decays = False

    def slots(self) -> dict[str, Slot]:
        return {"x0": Slot(lambda param: param)}

    def shared(self) -> dict[str, ArrayLike]:
        zeros = jnp.zeros_like(self.s_init, shape=self.num_betas)
        return {"r": zeros, "m": zeros, "v": zeros, "s": zeros + self.s_init, "last_scale": 0.0}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        return {"x0": jnp.where(leaf.step == 1, leaf.param, leaf.x0)}

    def tally(self, g: Array, old: Leaf, new: Leaf) -> dict[str, Array]:
        p, back = new.param, new.x0 - new.param
        return {
            "gg": vdot(g, g),
            "pp": vdot(p, p),
            "g_back": vdot(g, back),
            "p_back": vdot(p, back),
        }

    def conclude(self, sums: dict[str, Array], tree: Leaf) -> dict[str, Array]:
        scale = tree.s.sum()
        pull = self.weight_decay * scale * normalize(safe_sqrt(sums["gg"]), sums["pp"], self.eps)
        outcome = safe_divide(sums["g_back"] + pull * sums["p_back"], scale + self.eps)
        betas = jnp.asarray(1 - 0.1 ** np.arange(1, self.num_betas + 1), scale.dtype)
        m = jnp.maximum(betas * tree.m, abs(outcome) + self.eps)
        v = betas**2 * tree.v + outcome**2
        r = betas * tree.r + jnp.clip(outcome, -tree.m, tree.m) * tree.s
        s = normalize(self.s_init / self.num_betas * m + jnp.maximum(r, 0), v, self.eps)
        return {"r": r, "m": m, "v": v, "s": s, "last_scale": scale}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        growth = safe_divide(leaf.s.sum(), leaf.last_scale + self.eps)
        return (growth - 1) * (leaf.param - leaf.x0) + leaf.s.sum() * leaf.base_optimizer
