"""Functions of stacks of matrices, with derivatives that hold where eigenvalues repeat."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradtx.numerics import after, safe_divide, straight_through

exact_matmul = functools.partial(jnp.matmul, precision="highest")

_ORDERS = 3


def adjoint(x: Array) -> Array:
    return x.mT.conj()


def identity_like(x: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


def _trace(x: Array) -> Array:
    return jnp.trace(x, axis1=-2, axis2=-1)[..., None, None]


def decompose(function: Callable[[Array], Any], stack: Array) -> Any:
    """A decomposition of each matrix in a stack.

    On a CPU, JAX waits for a stack's matrices on the threads that would decompose them. A few
    stacks at once then hang for ever, so there the matrices go one by one.
    """
    if stack.ndim == 2:
        return function(stack)
    return lax.platform_dependent(stack, cpu=lambda x: lax.map(function, x), default=function)


def in_turn(function: Callable[..., Array], *arguments: Sequence[Array]) -> list[Array]:
    """`map`, with each call waiting for the last. Under `vmap`, `decompose` relies on that."""
    results: list[Array] = []
    for first, *others in zip(*arguments, strict=True):
        results.append(function(after(first, results[-1].sum()) if results else first, *others))
    return results


def inverse_fourth_root(matrix: Array, eps: Array, relative_eps: Array) -> Array:
    """(A + (eps + relative_eps·tr A)·I)^(−1/4), for positive semidefinite A."""
    ridge = eps + relative_eps * _trace(matrix).real
    matrix = matrix + ridge.astype(matrix.dtype) * identity_like(matrix)
    fixed = lax.stop_gradient(matrix)
    values, basis = decompose(jnp.linalg.eigh, fixed)
    values = jnp.maximum(values, lax.stop_gradient(ridge)[..., 0]).astype(matrix.dtype)

    def from_basis(x: Array) -> Array:
        return exact_matmul(x, adjoint(basis))

    # Eigenvectors have no derivative where eigenvalues repeat, but the root does. So the basis is
    # held still, and the root is expanded in a change that is 0.
    change = exact_matmul(adjoint(basis), exact_matmul(matrix - fixed, basis))
    for _ in range(2):
        values = jnp.sqrt(values)
        change = _change_of_root(values, change)
    inverse = safe_divide(1, values)[..., None, :]
    series = identity_like(matrix) * inverse
    for _ in range(_ORDERS):
        series = (identity_like(matrix) - exact_matmul(series, change)) * inverse
    return straight_through(from_basis(basis * inverse), from_basis(exact_matmul(basis, series)))


def _change_of_root(roots: Array, change: Array) -> Array:
    """D such that (diag(roots) + D)² = diag(roots)² + change, right to `_ORDERS` derivatives."""
    weights = safe_divide(1, roots[..., :, None] + roots[..., None, :])
    result = change * weights
    for _ in range(_ORDERS - 1):
        result = (change - exact_matmul(result, result)) * weights
    return result


def refined_eigenvectors(matrix: Array, basis: Array, relative_eps: Array) -> Array:
    """One step of orthogonal iteration. The ridge keeps it smooth where the matrix is singular."""
    product = exact_matmul(safe_divide(matrix, _trace(matrix)), basis)
    return decompose(jnp.linalg.qr, product + relative_eps.astype(basis.dtype) * basis)[0]


def newton_schulz(x: Array, coefficients: Array) -> Array:
    """X ← (a + b·XXᴴ + c·(XXᴴ)²)·X, for each row (a, b, c).

    For an oblong X, several steps are taken on its smaller Gram matrix before X itself is touched.
    """
    if max(x.shape[-2:]) <= 1.5 * min(x.shape[-2:]):
        return _in_runs(x, coefficients, 1)
    # A run multiplies rounding errors by 12 a step, and accelerators round their products sooner.
    long, short = (functools.partial(_in_runs, run=run) for run in (5, 3))
    return lax.platform_dependent(x, coefficients, cpu=long, default=short)


def _in_runs(x: Array, coefficients: Array, run: int) -> Array:
    rows, columns = x.shape[-2:]
    for stop in reversed(range(len(coefficients), 0, -run)):
        gram, factors = adjoint(x) @ x if rows > columns else x @ adjoint(x), list[Array]()
        for a, b, c in coefficients[max(stop - run, 0) : stop]:
            gram = factors[-1] @ gram @ factors[-1] if factors else gram
            factors.append(a * identity_like(gram) + b * gram + c * (gram @ gram))
        total = functools.reduce(jnp.matmul, factors)
        x = x @ total if rows > columns else total @ x
    return x
