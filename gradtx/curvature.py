"""The curvature of a loss: products with its Hessian, the diagonal, and the top eigenpairs.

For the Gauss–Newton matrix, pass any of these functions the result of `gauss_newton`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.sparse.linalg import lobpcg_standard
from jax.flatten_util import ravel_pytree

from gradtx.docstrings import complete
from gradtx.meta.gauss_newton import gauss_newton
from gradtx.meta.inputs import as_integer, as_loss
from gradtx.meta.modules import Model
from gradtx.meta.runtime import require
from gradtx.meta.step import Arrays
from gradtx.numerics import safe_divide, widen
from gradtx.pytrees import PyTree
from gradtx.pytrees.arithmetic import random_like

__all__ = ["diagonal", "gauss_newton", "gauss_newton_product", "hessian_product", "top_eigenpairs"]

Loss = Callable[[PyTree], Array]

_NOT_CONVERGED = (
    "top_eigenpairs did not converge: a residual is {found:.3g} times the largest eigenvalue, and "
    "the tolerance is {limit:g}. Raise max_steps or the tolerance."
)


class _Hessian:
    """A linear function of the params' floats, in at least 32 bits."""

    def __init__(self, name: str, loss_fn: Loss, params: PyTree) -> None:
        self.model = model = Model(params)
        for i, x in model.floats.items():
            if jnp.iscomplexobj(x):
                raise TypeError(f"{name}: split the complex {model.layout.describe(i)} in two.")

        def loss(leaves: Arrays) -> Array:
            own = [x.astype(p.dtype) for x, p in zip(leaves, model.floats.values(), strict=True)]
            return as_loss(loss_fn(model.with_floats(own)), f"{name}: loss_fn")

        self.point, self._gradient = list(map(widen, model.floats.values())), jax.grad(loss)

    def __call__(self, vector: Arrays) -> Arrays:
        return jax.jvp(self._gradient, (self.point,), (vector,))[1]

    def flat(self, vector: Array) -> Array:
        return ravel_pytree(self(ravel_pytree(self.point)[1](vector)))[0]

    def tree(self, leaves: Arrays) -> PyTree:
        return self.model.layout.build(dict(zip(self.model.floats, leaves, strict=True)))


def hessian_product(loss_fn: Loss, params: PyTree, vector: PyTree) -> PyTree:
    """Multiplies the Hessian by a vector, at the cost of two or three gradients.

    Returns:
        A tree like the params, with `None` for the leaves that are not trained.

    Examples:
        >>> float(gradtx.curvature.hessian_product(lambda p: p**3, 2.0, 1.0))
        12.0
    """
    hessian = _Hessian("hessian_product", loss_fn, params)
    layout, tangents = hessian.model.layout, []
    given = layout.view(vector, "hessian_product: vector")
    for i, x in zip(hessian.model.floats, hessian.point, strict=True):
        if given[i] is not None and jnp.shape(given[i]) != x.shape:
            raise ValueError(f"hessian_product: vector needs {x.shape} at {layout.describe(i)}.")
        tangents.append(jnp.zeros_like(x) if given[i] is None else jnp.asarray(given[i], x.dtype))
    return hessian.tree(hessian(tangents))


def gauss_newton_product(
    model_fn: Callable[[PyTree], PyTree], loss_fn: Loss, params: PyTree, vector: PyTree
) -> PyTree:
    """Multiplies the Gauss–Newton matrix of `loss_fn(model_fn(params))` by a vector.

    Args:
        model_fn: A function from the params to a tree of outputs.
        loss_fn: A function from those outputs to a scalar.

    Returns:
        A tree like the params.
    """
    return hessian_product(gauss_newton(model_fn, loss_fn), params, vector)


def diagonal(
    loss_fn: Loss, params: PyTree, *, key: Array | None = None, samples: int | None = None
) -> PyTree:
    """The Hessian's diagonal: exact, or with `samples` Hutchinson's estimate.

        diagonal ≈ the mean of v·(H·v), with v a vector of random signs

    Args:
        key: A PRNG key for the estimate.
        samples: The number of products to average. The exact diagonal takes one for each element.

    Returns:
        A tree like the params.

    References:
        Bekas et al., 2007, https://doi.org/10.1016/j.apnum.2007.01.003
    """
    hessian = _Hessian("diagonal", loss_fn, params)
    if (key is None) != (samples is None):
        raise TypeError("diagonal: pass both key and samples for an estimate, or neither.")
    if key is None:
        flat, unravel = ravel_pytree(hessian.point)

        def element(i: Array) -> Array:
            return hessian.flat(jax.nn.one_hot(i, flat.size, dtype=flat.dtype))[i]

        return hessian.tree(unravel(lax.map(element, jnp.arange(flat.size), batch_size=16)))

    def add_sample(total: Arrays, key: Array) -> tuple[Arrays, None]:
        signs = random_like(key, hessian.point, jax.random.rademacher)
        return jax.tree.map(lambda t, v, hv: t + v * hv / count, total, signs, hessian(signs)), None

    count = as_integer(samples, "diagonal: samples", at_least=1)
    zeros = list(map(jnp.zeros_like, hessian.point))
    return hessian.tree(lax.scan(add_sample, zeros, jax.random.split(key, count))[0])


def top_eigenpairs(
    loss_fn: Loss,
    params: PyTree,
    k: int,
    *,
    key: Array,
    tolerance: float | None = None,
    max_steps: int = 500,
) -> tuple[Array, PyTree]:
    """The Hessian's k largest eigenvalues and their vectors, by JAX's LOBPCG solver.

    The eigenvalues have derivatives, so they can be a penalty. The vectors count as constants.

    Args:
        k: How many.
        key: A PRNG key for the first guess.
        tolerance: The largest ‖H·v − λ·v‖, relative to the largest eigenvalue. The default is 1e-3
            for float32, and follows the params' precision.
        max_steps: The most iterations, each of which takes about 4·k products.

    Returns:
        The eigenvalues, with the largest first, and a tree like the params that has the unit
        vectors along a new first axis.

    Raises:
        JaxRuntimeError: If the tolerance is not met.

    Examples:
        >>> def loss(p):
        ...     return jnp.arange(20.0) @ p**2 / 2
        >>> key = jax.random.key(0)
        >>> values, _ = gradtx.curvature.top_eigenpairs(loss, jnp.ones(20), 2, key=key)
        >>> [round(float(x), 2) for x in values]
        [19.0, 18.0]

    References:
        Knyazev, 2001, https://doi.org/10.1137/S1064827500366124
    """
    hessian = _Hessian("top_eigenpairs", loss_fn, params)
    flat, unravel = ravel_pytree(hessian.point)
    if (k := as_integer(k, "top_eigenpairs: k", at_least=1)) > flat.size:
        raise ValueError(f"top_eigenpairs: k is {k}, but the params have {flat.size} elements.")
    if tolerance is None:
        tolerance = (
            3 * max(float(jnp.finfo(x.dtype).eps) for x in hessian.model.floats.values()) ** 0.5
        )

    def products(columns: Array) -> Array:
        return lax.map(hessian.flat, columns.T).T

    def constant(columns: Array) -> Array:
        return lax.stop_gradient(products(columns))

    if flat.size <= 5 * k:  # which is too small for LOBPCG
        columns = jnp.linalg.eigh(constant(jnp.eye(flat.size, dtype=flat.dtype)))[1][:, ::-1][:, :k]
    else:
        guess = jax.random.normal(key, (flat.size, k), flat.dtype)
        # The solver's test is relative to λ + |H·v|, so a shift keeps it from stalling at λ ≤ 0.
        shift = jnp.linalg.norm(constant(twice := constant(guess[:, :1])))
        shift = safe_divide(shift, jnp.linalg.norm(twice))
        shift = jnp.where(shift == 0, 1, shift)
        # It also multiplies its tolerance by ten times the size.
        scaled = tolerance / 8 / (10 * flat.size)
        columns = lobpcg_standard(lambda x: constant(x) / shift + x, guess, max_steps, scaled)[1]
    images = products(columns)
    values = (columns * images).sum(0)
    residual = jnp.linalg.norm(lax.stop_gradient(images - values * columns), axis=0).max()
    size = lax.stop_gradient(abs(values).max())
    values, columns = require(
        [values, columns], safe_divide(residual, size), tolerance, _NOT_CONVERGED
    )
    return values, hessian.tree(jax.vmap(unravel, 1)(columns))


complete(
    globals(),
    loss_fn="A function from the params alone to a scalar.",
    params="The point at which to differentiate: any pytree, or an Equinox or NNX module.",
    vector="A tree like the params, in which `None` stands for zeros.",
)
