"""Functions of stacks of matrices, with derivatives that hold where eigenvalues repeat."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from gradtx.backend.cpu import decompose, one_after_another
from gradtx.numerics import safe_divide, straight_through

exact_matmul = functools.partial(jnp.matmul, precision="highest")

_ORDERS = 3


def adjoint(x: Array) -> Array:
    return x.mT.conj()


def identity_like(x: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


def _trace(x: Array) -> Array:
    return jnp.trace(x, axis1=-2, axis2=-1)[..., None, None]


def svd(stack: Array) -> tuple[Array, Array, Array]:
    """The reduced singular value decomposition of each matrix."""
    return decompose(functools.partial(jnp.linalg.svd, full_matrices=False), stack)


def singular_values(stack: Array) -> Array:
    return decompose(jnp.linalg.svdvals, stack)


def inverse_fourth_roots(stacks: Sequence[Array], eps: Array, relative_eps: Array) -> list[Array]:
    return one_after_another(lambda x: inverse_fourth_root(x, eps, relative_eps), stacks)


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


def refined_eigenvectors(
    stacks: Sequence[Array], bases: Sequence[Array], relative_eps: Array
) -> list[Array]:
    """One step of orthogonal iteration. The ridge keeps it smooth where a matrix is singular."""

    def refined(matrix: Array, basis: Array) -> Array:
        product = exact_matmul(safe_divide(matrix, _trace(matrix)), basis)
        return decompose(jnp.linalg.qr, product + relative_eps.astype(basis.dtype) * basis)[0]

    return one_after_another(refined, stacks, bases)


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
