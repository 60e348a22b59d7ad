"""The three matrix routines that optax has at its top level."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gradtx.numerics import safe_divide, widen
from gradtx.pytrees import PyTree, global_norm, vdot
from gradtx.pytrees.arithmetic import add_scale, scale


def power_iteration(
    matrix: ArrayLike | Callable[[PyTree], PyTree],
    *,
    v0: PyTree = None,
    num_iters: ArrayLike = 100,
    error_tolerance: ArrayLike = 1e-6,
    precision: lax.Precision = lax.Precision.HIGHEST,
    key: Array | None = None,
) -> tuple[Array, PyTree]:
    """Finds the eigenvalue of largest magnitude, by repeating v ← A·v / ‖A·v‖.

    Args:
        matrix: A square matrix A, or the function v ↦ A·v on pytrees.
        v0: The first vector. A function needs one, and for a matrix the default is random.
        num_iters: The most iterations.
        error_tolerance: It stops once ‖A·v − λ·v‖ is below this share of |λ|.
        precision: That of the matrix products.
        key: The PRNG key for the first vector.

    Returns:
        The eigenvalue λ, and its eigenvector of norm 1.

    Examples:
        >>> round(float(gradtx.power_iteration(jnp.diag(jnp.array([1.0, -3.0])))[0]), 3)
        -3.0
    """
    if callable(matrix):
        if v0 is None:
            raise ValueError("power_iteration: a function needs a first vector, so pass v0.")
        product = matrix
    else:
        a = jnp.asarray(matrix, jnp.result_type(matrix, 1.0))
        product = jax.tree_util.Partial(jnp.matmul, a, precision=precision)
        key = jax.random.key(0) if key is None else key
        v0 = jax.random.normal(key, a.shape[-1:], a.dtype) if v0 is None else v0

    def from_vector(v: PyTree, done: Any) -> tuple[Any, ...]:
        size = global_norm(v)
        v = jax.tree.map(lambda x: safe_divide(x, size).astype(jnp.result_type(x, 1.0)), v)
        image = product(v)
        return v, image, vdot(v, image), done

    def goes_on(loop: tuple[Any, ...]) -> Array:
        v, image, value, done = loop
        residual = global_norm(add_scale(image, -value, v))
        return (residual > error_tolerance * abs(value)) & (done < num_iters)

    first = from_vector(v0, 1)
    v, _, value, _ = lax.while_loop(goes_on, lambda loop: from_vector(loop[1], loop[3] + 1), first)
    return value, v


def matrix_inverse_pth_root(
    matrix: ArrayLike,
    p: ArrayLike,
    num_iters: ArrayLike = 100,
    ridge_epsilon: ArrayLike = 1e-6,
    error_tolerance: ArrayLike = 1e-6,
    precision: lax.Precision = lax.Precision.HIGHEST,
) -> tuple[Array, Array]:
    """Computes (A + ridge_epsilon·λ·I)^(−1/p), where λ is A's largest eigenvalue.

    Args:
        matrix: A symmetric matrix A with no negative eigenvalue.
        p: The root, which may be any positive number.
        num_iters: Not used, since this takes an eigendecomposition and does not iterate.
        ridge_epsilon: The damping, as a share of λ.
        error_tolerance: Not used.
        precision: That of the matrix products.

    Returns:
        The root, and the largest error of the eigendecomposition as a share of λ.
    """
    dtype = jnp.result_type(matrix, 1.0)
    values, vectors = jnp.linalg.eigh(a := widen(jnp.asarray(matrix, dtype)))
    largest = jnp.maximum(values[-1], 1e-16)

    def with_eigenvalues(x: Array) -> Array:
        return jnp.matmul(vectors * x, vectors.conj().T, precision=precision)

    root = with_eigenvalues((jnp.maximum(values, 0) + ridge_epsilon * largest) ** (-1 / p))
    return root.astype(dtype), abs(with_eigenvalues(values) - a).max() / largest


def nnls(
    A: ArrayLike, b: ArrayLike, iters: int, unroll: int | bool = 1, L: ArrayLike | None = None
) -> Array:
    """Non-negative least squares: minimizes ‖A·x − b‖² over x ≥ 0, with FISTA.

    Args:
        A: A matrix of shape (m, n).
        b: A vector of length m, or several as the columns of a matrix.
        iters: The number of iterations.
        unroll: As for `lax.scan`.
        L: A bound on the largest eigenvalue of AᵀA. The default is one from its norms.

    Returns:
        x, of shape (n,) or with a column for each of b's.

    References:
        Beck and Teboulle, 2009, https://doi.org/10.1137/080716542
    """
    A, b = (jnp.asarray(x, jnp.result_type(A, b, 1.0)) for x in (A, b))
    if A.ndim != 2 or b.ndim not in (1, 2) or len(A) != len(b):
        raise ValueError(f"nnls: A must be (m, n) and b (m,) or (m, k), got {A.shape}, {b.shape}.")
    gram, target = A.T @ A, A.T @ b
    bound = jnp.minimum(global_norm(gram), abs(gram).sum(0).max(initial=0)) if L is None else L
    size = safe_divide(1, bound).astype(A.dtype)

    def step(carry: tuple[Array, Array, Array], _: None) -> tuple[Any, None]:
        x, ahead, t = carry
        new = jnp.maximum(ahead + scale(size, target - gram @ ahead), 0)
        next_t = 0.5 + jnp.sqrt(0.25 + t * t)
        return (new, new + (t - 1) / next_t * (new - x), next_t), None

    zeros = jnp.zeros_like(target)
    return lax.scan(step, (zeros, zeros, jnp.ones_like(size)), length=iters, unroll=unroll)[0][0]
