"""A loss whose second derivative leaves out the model's own curvature."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from gradtx.meta.modules import Model
from gradtx.meta.partial import add, floats
from gradtx.pytrees import PyTree


def gauss_newton(
    model_fn: Callable[..., PyTree], loss_fn: Callable[..., Any]
) -> Callable[..., Any]:
    """The loss of a model, with the Gauss–Newton matrix JᵀHJ for its Hessian.

    J is the Jacobian of the model's outputs, and H the Hessian of the loss in them. For a convex
    loss that matrix has no negative eigenvalue. The value and the gradient are the true ones.

    Args:
        model_fn: `model_fn(params, *args) -> outputs`, a tree of arrays. To keep the curvature of a
            penalty, return the params among them.
        loss_fn: `loss_fn(outputs, *args) -> loss`.

    Returns:
        A function `(params, *args) -> loss`.

    Examples:
        >>> loss = gradtx.curvature.gauss_newton(lambda p: p**2, lambda y: y**2 / 2)
        >>> float(gradtx.curvature.hessian_product(loss, 3.0, 1.0))  # (2·3)²
        36.0

    References:
        Schraudolph, 2002, https://doi.org/10.1162/08997660260028683
    """

    def loss(params: PyTree, *args: Any) -> Any:
        model = Model(params)
        leaves = list(model.floats.values())
        held = lax.stop_gradient(leaves)

        def outputs(leaves: list[Any]) -> tuple[PyTree, PyTree]:
            result = model_fn(model.with_floats(leaves), *args)
            return floats(result), result

        moves = [x - still for x, still in zip(leaves, held, strict=True)]
        _, change, result = jax.jvp(outputs, (held,), (moves,), has_aux=True)
        return loss_fn(add(result, change), *args)

    return loss
