"""Curvature of a loss `loss(params, inputs, targets)`, with the params as one flat vector."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from gradtx.docstrings import complete
from gradtx.numerics import abs_sq
from gradtx.typing import Params

__all__ = ["fisher_diag", "hessian_diag", "hvp"]

Loss = Callable[[Params, Any, Any], Array]


def hvp(loss: Loss, v: Array, params: Params, inputs: Any, targets: Any) -> Params:
    """Multiplies the Hessian by a vector, without forming the Hessian.

    Args:
        v: A flat vector, with an element for each of the params'.

    Returns:
        H·v, as a tree like the params.
    """
    tangent = ravel_pytree(params)[1](v)
    return jax.jvp(lambda p: jax.grad(loss)(p, inputs, targets), (params,), (tangent,))[1]


def hessian_diag(loss: Loss, params: Params, inputs: Any, targets: Any) -> Array:
    """The exact diagonal of the Hessian, at the cost of one product for each element.

    Returns:
        A flat vector.
    """
    flat = ravel_pytree(params)[0]

    def element(i: Array) -> Array:
        unit = jax.nn.one_hot(i, flat.size, dtype=flat.dtype)
        return ravel_pytree(hvp(loss, unit, params, inputs, targets))[0][i]

    return jax.lax.map(element, jnp.arange(flat.size), batch_size=64)


def fisher_diag(negative_log_likelihood: Loss, params: Params, inputs: Any, targets: Any) -> Array:
    """The squared gradient, which for one example is the empirical Fisher matrix's diagonal.

    Args:
        negative_log_likelihood: A function `(params, inputs, targets) -> scalar`.

    Returns:
        A flat vector.
    """
    return abs_sq(ravel_pytree(jax.grad(negative_log_likelihood)(params, inputs, targets))[0])


complete(
    globals(),
    loss="A function `(params, inputs, targets) -> scalar`.",
    params="The point at which to differentiate.",
    inputs="The loss's second argument.",
    targets="The loss's third argument.",
)
