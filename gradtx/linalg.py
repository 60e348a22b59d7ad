"""Functions of stacks of matrices, with derivatives that hold where eigenvalues repeat."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.backend.cpu import decompose, one_after_another
from gradtx.numerics import abs_sq, is_narrow, norm, safe_divide, straight_through

exact_matmul = functools.partial(jnp.matmul, precision="highest")

_ORDERS = 3
# Each Newton–Schulz step on a Gram matrix multiplies its rounding errors by 12.
_LONGEST_RUN = 5


def adjoint(x: Array) -> Array:
    return x.mT.conj()


def identity_like(x: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


def trace(x: Array) -> Array:
    """Each matrix's trace, in a shape that broadcasts against the stack."""
    return jnp.diagonal(x, 0, -2, -1).sum(-1)[..., None, None]


def svd(stack: Array) -> tuple[Array, Array, Array]:
    """The reduced singular value decomposition of each matrix."""
    return decompose(functools.partial(jnp.linalg.svd, full_matrices=False), stack)


def singular_values(stack: Array) -> Array:
    return decompose(jnp.linalg.svdvals, stack)


def spectral_norm_from_below(stack: Array) -> Array:
    """For Hermitian matrices: two steps of power iteration, from the longest column."""
    unit = lax.stop_gradient(abs(stack).max((-2, -1), keepdims=True))
    stack = safe_divide(stack, unit)
    longest = jax.nn.one_hot(abs_sq(stack).sum(-2).argmax(-1), stack.shape[-1], dtype=stack.dtype)
    x = exact_matmul(stack, exact_matmul(stack, longest[..., None]))
    lengths = (norm(y, (-2, -1), keepdims=True) for y in (exact_matmul(stack, x), x))
    return unit * safe_divide(*lengths)


def triangular_inverses(stacks: Sequence[Array]) -> list[Array]:
    """The inverses of upper triangular matrices."""

    def inverse(x: Array) -> Array:
        return lax.linalg.triangular_solve(x, x * 0 + identity_like(x), left_side=True)

    return one_after_another(functools.partial(decompose, inverse), stacks)


def inverse_fourth_roots(stacks: Sequence[Array], eps: Array, relative_eps: Array) -> list[Array]:
    return one_after_another(lambda x: inverse_fourth_root(x, eps, relative_eps), stacks)


def inverse_fourth_root(matrix: Array, eps: Array, relative_eps: Array) -> Array:
    """(A + (eps + relative_eps·tr A)·I)^(−1/4), for positive semidefinite A."""
    ridge = eps + relative_eps * trace(matrix).real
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


def reordered(stack: Array, orders: Array, axis: int) -> Array:
    """Each matrix with its rows (axis −2) or its columns (axis −1) in its own order."""
    return jax.vmap(functools.partial(jnp.take, axis=axis, mode="clip"))(stack, orders)


def refined_eigenvectors(
    stacks: Sequence[Array], bases: Sequence[Array], relative_eps: Array
) -> tuple[list[Array], list[Array]]:
    """One step of orthogonal iteration, and the order into which it first sorts the vectors.

    The largest Rayleigh quotient comes first. The ridge keeps it smooth where a matrix is singular.
    """
    orders = []

    def refined(matrix: Array, basis: Array) -> Array:
        product = exact_matmul(safe_divide(matrix, trace(matrix)), basis)
        quotients = lax.stop_gradient((basis.conj() * product).real.sum(-2))
        # A quotient below 0 is a rounding error, and must not move its vector behind any padding.
        orders.append(jnp.argsort(-jnp.maximum(quotients, 0), stable=True))
        product += relative_eps.astype(basis.dtype) * basis
        return decompose(jnp.linalg.qr, reordered(product, orders[-1], -1))[0]

    return one_after_another(refined, stacks, bases), orders


def newton_schulz(x: Array, coefficients: Array) -> Array:
    """X ← (a + b·XXᴴ + c·(XXᴴ)²)·X, for each row (a, b, c)."""
    if is_narrow(x.dtype):
        return _step_by_step(x, coefficients)
    is_oblong = max(x.shape[-2:]) > 1.5 * min(x.shape[-2:])
    in_runs = functools.partial(_in_runs, run=_LONGEST_RUN if is_oblong else 1)
    # Runs need full-precision products, which on an accelerator cost more than the runs save.
    return lax.platform_dependent(x, coefficients, cpu=in_runs, default=_step_by_step)


def _step_by_step(x: Array, coefficients: Array) -> Array:
    def combined(weight: Array, y: Array, other: Array | None = None) -> Array:
        # In 16 bits, the coefficients would be too coarse.
        term = weight * y.astype(weight.dtype)
        return (term if other is None else term + other.astype(term.dtype)).astype(y.dtype)

    is_tall = x.shape[-2] > x.shape[-1]
    for a, b, c in coefficients:
        gram = adjoint(x) @ x if is_tall else x @ adjoint(x)
        factor = combined(b, gram, combined(c, gram) @ gram)
        # a·X is the largest term, so it stays out of the product, whose operands may be rounded.
        x = combined(a, x, x @ factor if is_tall else factor @ x)
    return x


def _in_runs(x: Array, coefficients: Array, run: int) -> Array:
    """Takes `run` steps on X's smaller Gram matrix before X itself is touched."""
    is_tall, times = x.shape[-2] > x.shape[-1], exact_matmul
    for stop in reversed(range(len(coefficients), 0, -run)):
        gram, factors = times(adjoint(x), x) if is_tall else times(x, adjoint(x)), list[Array]()
        for a, b, c in coefficients[max(stop - run, 0) : stop]:
            gram = times(times(factors[-1], gram), factors[-1]) if factors else gram
            factors.append(a * identity_like(gram) + b * gram + c * times(gram, gram))
        total = functools.reduce(times, factors)
        x = times(x, total) if is_tall else times(total, x)
    return x
