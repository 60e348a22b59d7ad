"""Preconditioners for the rows and the columns of each matrix."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.leaf import Leaf
from gradtx.core.module.base import static
from gradtx.core.module.fields import decay_rate, hyper, integer
from gradtx.core.storage.slots import Slot
from gradtx.linalg import (
    adjoint,
    exact_matmul,
    identity_like,
    inverse_fourth_roots,
    refined_eigenvectors,
    reordered,
    trace,
)
from gradtx.numerics import abs_sq, normalize
from gradtx.rules.matrices import as_matrix_axes
from gradtx.rules.matrix_rule import MatrixRule, StackSlot
from gradtx.typing import Hyper

# The growth of a block's statistics, in one step, that makes its roots useless.
_SURGE = 1e6
# KL-SOAP's first estimate of an eigenvalue, and its lowest.
_KL_START, _KL_FLOOR = 0.1, 4000.0**-2


class Kronecker(MatrixRule):
    """Keeps GGᵀ and GᵀG for each block of a matrix, and a costly function of each."""

    _: KW_ONLY
    update_every: int = integer(10)
    block_size: int = integer(512)
    weight_dimension_numbers: Any = static(None, convert=as_matrix_axes)

    def split(self, x: Array) -> Array:
        """x as a stack of equal blocks. Zeros pad it, and affect nothing."""
        stack = super().split(x)
        (down, height), (across, width) = map(self._tiling, stack.shape[1:])
        padding = (0, 0), (0, down * height - stack.shape[1]), (0, across * width - stack.shape[2])
        tiles = jnp.pad(stack, padding).reshape(-1, down, height, across, width)
        return tiles.swapaxes(2, 3).reshape(-1, height, width)

    def join(self, stack: Array, shape: tuple[int, ...]) -> Array:
        _, rows, columns = self.weight_dimension_numbers.sizes(shape)
        (down, height), (across, width) = map(self._tiling, (rows, columns))
        tiles = stack.reshape(-1, down, across, height, width).swapaxes(2, 3)
        padded = tiles.reshape(-1, down * height, across * width)
        return super().join(padded[:, :rows, :columns], shape)

    def _tiling(self, size: int) -> tuple[int, int]:
        count = math.ceil(size / self.block_size)
        return count, math.ceil(size / count)

    def side_slots(self, left: str, right: str, identity: bool = False) -> dict[str, Slot]:
        def slot(side: int) -> Slot:
            def like(p: Array) -> Any:
                return grams(self.split(p))[side] if self.weight_dimension_numbers else None

            return StackSlot((lambda p: identity_like(like(p))) if identity else 0.0, like=like)

        return {left: slot(0), right: slot(1)}


def grams(blocks: Array) -> tuple[Array, Array]:
    return exact_matmul(blocks, adjoint(blocks)), exact_matmul(adjoint(blocks), blocks)


def between(left: Array, x: Array, right: Array) -> Array:
    # Rounded operands would bury the weak directions of x, which preconditioning then magnifies.
    return exact_matmul(exact_matmul(left, x), right)


class scale_by_shampoo(Kronecker):
    """Shampoo's direction: output = L^(−1/4)·G·R^(−1/4), where L and R gather G·Gᵀ and Gᵀ·G.

    A leaf that is not a matrix is divided by the root of its own squares, as in Adagrad. The roots
    are also computed at the first step, and for a block whose L has just grown a million times.

    Args:
        b2: The decay rate of L and R. With `None` they are sums, as in the paper.
        eps: It is added to their diagonals.

    References:
        Gupta et al., 2018, https://arxiv.org/abs/1802.09568
    """

    b2: Hyper = decay_rate(None)
    eps: Hyper = hyper(1e-16, at_least=0)
    relative_eps: Hyper = hyper(1e-6, at_least=0)

    def slots(self) -> dict[str, Slot]:
        diagonal = Slot(real=True, like=lambda p: None if self.weight_dimension_numbers else p)
        sides = self.side_slots("left", "right") | self.side_slots("left_root", "right_root")
        return sides | {"diagonal": diagonal}

    def updated(self, old: Array, new: Array) -> Array:
        return old + new if self.b2 is None else self.b2.average(old, new)

    def debiased(self, total: Array) -> Array:
        return total if self.b2 is None else self.b2.debias(total)

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        if self.weight_dimension_numbers:
            return leaf.slots
        return {"diagonal": self.updated(leaf.diagonal, abs_sq(g))}

    def accumulate_stacks(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        left, right = map(self.updated, (leaf.left, leaf.right), grams(g))
        # A block that was idle has roots that are far too large for its first real gradient.
        woke = _SURGE * trace(leaf.left).real < trace(left).real
        return {
            "left": left,
            "right": right,
            "due": woke | ((leaf.step - 1) % self.update_every == 0),
        }

    def refresh(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        sides = [self.debiased(leaf.left), self.debiased(leaf.right)]
        left, right = inverse_fourth_roots(sides, self.eps, self.relative_eps)
        return {"left_root": left, "right_root": right}

    def precondition(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        return {"result": between(leaf.left_root, g, leaf.right_root)}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        if self.weight_dimension_numbers:
            return leaf.result
        return normalize(g, self.debiased(leaf.diagonal), self.eps, eps_in_sqrt=True)


class scale_by_soap(Kronecker):
    """SOAP's direction: output = U·adam(Uᵀ·G·V)·Vᵀ, in the eigenbases of Shampoo's L and R.

    U and V start as the identity. At each refresh their vectors are sorted by estimated eigenvalue,
    along with Adam's second moments, and refined by one step of orthogonal iteration. A leaf that
    is not a matrix gets plain Adam.

    Args:
        b2: The decay rate of L, R and Adam's second moment.

    References:
        Vyas et al., 2024, https://arxiv.org/abs/2409.11321
    """

    b1: Hyper = decay_rate(0.95)
    b2: Hyper = decay_rate(0.95)
    eps: Hyper = hyper(1e-8, at_least=0)
    relative_eps: Hyper = hyper(1e-6, at_least=0)
    _: KW_ONLY
    kl: bool = static(False)

    def slots(self) -> dict[str, Slot]:
        nu = StackSlot(
            real=True, like=lambda p: self.split(p) if self.weight_dimension_numbers else p
        )
        bases = self.side_slots("left_basis", "right_basis", identity=True)
        return {"mu": Slot(), "nu": nu} | self.side_slots("left", "right") | bases

    def statistics(self, g: Array, leaf: Leaf) -> tuple[Array, Array]:
        def whitened(x: Array, side: Array, basis: Array) -> Array:
            values = (basis.conj() * exact_matmul(side, basis)).real.sum(-2, keepdims=True)
            values += self.relative_eps * values.sum(-1, keepdims=True)
            # The start fades as it would in the moving average.
            values += _KL_START * (1 - 1 / self.b2.debias(1.0))
            rotated = exact_matmul(x, basis)
            scaled = rotated / (x.shape[-1] * jnp.maximum(values, _KL_FLOOR))
            return exact_matmul(scaled, adjoint(rotated))

        if not self.kl:
            return grams(g)
        left = whitened(g, leaf.right, leaf.right_basis)
        return left, whitened(adjoint(g), leaf.left, leaf.left_basis)

    def adam(self, mu: Array, nu: Array) -> Array:
        return normalize(self.b1.debias(mu), self.b2.debias(nu), self.eps)

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        mu = self.b1.average(leaf.mu, g)
        if not self.weight_dimension_numbers:
            return {"mu": mu, "nu": self.b2.average(leaf.nu, abs_sq(g))}
        return leaf.slots | {"mu": mu, "momentum": mu}

    def accumulate_stacks(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        before, behind = leaf.left_basis, leaf.right_basis
        rotated, momentum = (between(adjoint(before), x, behind) for x in (g, leaf.momentum))
        nu = self.b2.average(leaf.nu, abs_sq(rotated))
        result = before @ self.adam(momentum, nu) @ adjoint(behind)
        left, right = map(self.b2.average, (leaf.left, leaf.right), self.statistics(g, leaf))
        due = jnp.full_like(g, leaf.step % self.update_every == 0, bool, (len(g), 1, 1))
        return {"nu": nu, "left": left, "right": right, "result": result, "due": due}

    def refresh(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        sides, bases = [leaf.left, leaf.right], [leaf.left_basis, leaf.right_basis]
        (left, right), (rows, columns) = refined_eigenvectors(sides, bases, self.relative_eps)
        # Orthogonal iteration puts the strongest direction first, so its moments must be there.
        nu = reordered(reordered(leaf.nu, rows, -2), columns, -1)
        return {"left_basis": left, "right_basis": right, "nu": nu}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return leaf.result if self.weight_dimension_numbers else self.adam(leaf.mu, leaf.nu)
