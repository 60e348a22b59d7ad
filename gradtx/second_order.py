"""Curvature of a loss `loss(params, inputs, targets)`, with the params as one flat vector."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.flatten_util import ravel_pytree

from gradtx import curvature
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
    return curvature.hessian_product(lambda p: loss(p, inputs, targets), params, tangent)


def hessian_diag(loss: Loss, params: Params, inputs: Any, targets: Any) -> Array:
    """The exact diagonal of the Hessian, at the cost of one product for each element.

    Returns:
        A flat vector.
    """
    return ravel_pytree(curvature.diagonal(lambda p: loss(p, inputs, targets), params))[0]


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
