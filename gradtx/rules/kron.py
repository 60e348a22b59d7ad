"""A preconditioner that is fitted by gradient descent, and needs no eigenvectors."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from gradtx.core.leaf import Leaf
from gradtx.core.module.fields import decay_rate, hyper, integer
from gradtx.core.storage.slots import Slot
from gradtx.linalg import (
    adjoint,
    exact_matmul,
    spectral_norm_from_below,
    trace,
    triangular_inverses,
)
from gradtx.numerics import abs_sq, norm, normalize, safe_divide, safe_sqrt
from gradtx.rules.shampoo import Kronecker, between, grams
from gradtx.typing import Hyper

_LARGEST_RMS = 1.1


class scale_by_kron(Kronecker):
    """The direction of PSGD with Kronecker factors: output = LᵀL·m̂·RᵀR, which is m̂ whitened.

        A = L·m̂·Rᵀ,   B = L⁻ᵀ·V·R⁻¹
        L ← L − precond_lr·triu(AAᵀ − BBᵀ)·L / ‖AAᵀ + BBᵀ‖,   and R likewise

    L and R are triangular. V is white noise, and BBᵀ is its exact mean, so nothing is random. The
    output's root mean square is clipped at 1.1. A leaf that is not a matrix is whitened element by
    element: m̂ is divided by the root of its own moving average of squares.

    Args:
        b2: The decay rate of that moving average.
        eps: The size of the noise that is taken to lie on m̂, which bounds L and R.
        relative_eps: More such noise, with this share of m̂'s mean square.
        update_every: The number of steps between two updates of L and R.

    References:
        Li, 2018, https://arxiv.org/abs/1512.04202
    """

    b1: Hyper = decay_rate(0.8)
    b2: Hyper = decay_rate(0.95)
    eps: Hyper = hyper(1e-8, at_least=0)
    precond_lr: Hyper = hyper(0.1, at_least=0, below=1)
    relative_eps: Hyper = hyper(1e-7, at_least=0)
    _: KW_ONLY
    initial_steps: int = integer(500, at_least=0)

    def slots(self) -> dict[str, Slot]:
        nu = Slot(real=True, like=lambda p: None if self.weight_dimension_numbers else p)
        return {"mu": Slot(), "nu": nu} | self.side_slots("left", "right", identity=True)

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        mu = self.b1.average(leaf.mu, g)
        if self.weight_dimension_numbers:
            return leaf.slots | {"mu": mu, "momentum": mu}
        return {"mu": mu, "nu": self.b2.average(leaf.nu, abs_sq(self.b1.debias(mu)))}

    def operands(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        return {"g": self.b1.debias(leaf.momentum)}

    def accumulate_stacks(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        due = (leaf.step <= self.initial_steps) | (leaf.step % self.update_every == 0)
        return {"due": jnp.full_like(g, due, bool, (len(g), 1, 1))}

    def refresh(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        sides = [leaf.left, leaf.right]
        noise = self.eps**2 + self.relative_eps * abs_sq(g).mean((-2, -1), keepdims=True)
        signal = grams(between(leaf.left, g, adjoint(leaf.right)))
        squares = [grams(q)[0] for q in sides]
        inverses = [grams(x)[1] for x in triangular_inverses(sides)]
        for n, q in enumerate(sides):
            seen = signal[n] + noise * trace(squares[1 - n]) * squares[n]
            wanted = trace(inverses[1 - n]) * inverses[n]
            slope = safe_divide(jnp.triu(seen - wanted), spectral_norm_from_below(seen + wanted))
            sides[n] = q - self.precond_lr * exact_matmul(slope, q)
        # Only their product matters, so one could overflow while the other underflows.
        balance = safe_sqrt(safe_divide(*(norm(q, (-2, -1), keepdims=True) for q in sides)))
        return {"left": sides[0] / balance, "right": sides[1] * balance}

    def precondition(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        whitened = between(
            adjoint(leaf.left), between(leaf.left, g, adjoint(leaf.right)), leaf.right
        )
        size = norm(whitened, (-2, -1), keepdims=True) / (g[0].size ** 0.5 * _LARGEST_RMS)
        return {"result": whitened / jnp.maximum(size, 1)}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        if self.weight_dimension_numbers:
            return leaf.result
        return normalize(self.b1.debias(leaf.mu), self.b2.debias(leaf.nu), self.eps)
