"""Solvers of H·x = b, where H is known only by its products: `solver(matvec, b) -> x`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.core.module.base import Module, static
from gradtx.core.module.fields import number
from gradtx.meta.inputs import as_integer
from gradtx.pytrees import PyTree, global_norm

Matvec = Callable[[PyTree], PyTree]
Solver = Callable[[Matvec, PyTree], PyTree]


def _positive_count(value: Any) -> int:
    return as_integer(value, "the count", at_least=1)


def _resolution(b: PyTree) -> float:
    return max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(b)) ** 0.75


class conjugate_gradient(Module):
    """Conjugate gradients: the solver of `implicit` and `at_minimum` for a positive Hessian.

    Args:
        max_steps: The most Hessian products.
        rtol: The relative residual to stop at. The default is about as small as the type can reach.

    Returns:
        A function `(matvec, b) -> x`.
    """

    max_steps: int = static(1000, convert=_positive_count)
    rtol: Any = number(None, at_least=0)

    def __call__(self, matvec: Matvec, b: PyTree) -> PyTree:
        rtol = _resolution(b) if self.rtol is None else self.rtol
        return jax.scipy.sparse.linalg.cg(matvec, b, tol=rtol, maxiter=self.max_steps)[0]


class gmres(Module):
    """Restarted GMRES: the solver for a matrix that is not symmetric, as `at_fixed_point`'s is.

    Args:
        max_steps: About the most products.
        rtol: The relative residual to stop at. The default is about as small as the type can reach.
        restart: The products between two restarts. Each holds a copy of the point.

    Returns:
        A function `(matvec, b) -> x`.
    """

    max_steps: int = static(1000, convert=_positive_count)
    rtol: Any = number(None, at_least=0)
    restart: int = static(40, convert=_positive_count)

    def __call__(self, matvec: Matvec, b: PyTree) -> PyTree:
        restart = min(self.restart, self.max_steps)
        return jax.scipy.sparse.linalg.gmres(
            matvec,
            b,
            tol=_resolution(b) if self.rtol is None else self.rtol,
            restart=restart,
            maxiter=self.max_steps // restart,
            solve_method="incremental",
        )[0]


class neumann(Module):
    """A solver for `implicit` and `at_minimum`: the series x = α·Σₖ(1 − α·H)ᵏ·b.

    Args:
        terms: The most terms.
        step_size: α, which must be below 2 over H's largest eigenvalue. The default is 1 over an
            estimate of that eigenvalue, which costs 20 products.

    Returns:
        A function `(matvec, b) -> x`.

    References:
        Lorraine et al., 2020, https://arxiv.org/abs/1911.02590
    """

    terms: int = static(1000, convert=_positive_count)
    step_size: Any = number(None, at_least=0)

    def __call__(self, matvec: Matvec, b: PyTree) -> PyTree:
        size = 1 / _largest_eigenvalue(matvec, b) if self.step_size is None else self.step_size
        negligible = _resolution(b) * global_norm(b)

        def unfinished(loop: tuple[Array, PyTree, PyTree]) -> Array:
            return (loop[0] < self.terms) & (global_norm(loop[1]) > negligible)

        def add_term(loop: tuple[Array, PyTree, PyTree]) -> tuple[Array, PyTree, PyTree]:
            count, term, total = loop
            term = jax.tree.map(lambda x, y: x - size * y, term, matvec(term))
            return count + 1, term, jax.tree.map(jnp.add, total, term)

        total = lax.while_loop(unfinished, add_term, (jnp.ones((), int), b, b))[2]
        return jax.tree.map(lambda x: size * x, total)


def _largest_eigenvalue(matvec: Matvec, b: PyTree) -> Array:
    def iterate(_: Array, v: PyTree) -> PyTree:
        norm = global_norm(v)
        return matvec(jax.tree.map(lambda x: x / norm, v))

    return global_norm(lax.fori_loop(0, 20, iterate, b))
