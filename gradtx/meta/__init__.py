"""Derivatives of training: unrolled, implicit, online, and by evolution strategies."""

from gradtx.meta.evolution import Estimate, antithetic_es, persistent_es
from gradtx.meta.minimum import at_minimum, implicit
from gradtx.meta.problem import Unrolled
from gradtx.meta.solvers import conjugate_gradient, neumann
from gradtx.meta.tuning import Tuned, online
from gradtx.meta.unconstrained import Learnable, learnable
from gradtx.meta.unrolling import unroll

__all__ = [
    "Estimate",
    "Learnable",
    "Tuned",
    "Unrolled",
    "antithetic_es",
    "at_minimum",
    "conjugate_gradient",
    "implicit",
    "learnable",
    "neumann",
    "online",
    "persistent_es",
    "unroll",
]
