"""Losses for real-valued targets."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradtx.losses.inputs import beside, floats


def _errors(predictions: ArrayLike, targets: ArrayLike | None, name: str) -> Array:
    x = floats(predictions, f"{name}: predictions")
    return x if targets is None else x - beside(x, targets, f"{name}: targets")


def _of_one_shape(predictions: ArrayLike, targets: ArrayLike | None, name: str) -> Array:
    if targets is not None and (shape := jnp.shape(targets)) != jnp.shape(predictions):
        raise ValueError(
            f"{name}: targets have shape {shape}, but predictions {jnp.shape(predictions)}."
        )
    return _errors(predictions, targets, name)


def squared_error(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """The squared error (predictions − targets)², whose mean is the MSE.

    Returns:
        The loss of each element.
    """
    return _of_one_shape(predictions, targets, "squared_error") ** 2


def l2_loss(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """Half the squared error: (predictions − targets)²/2.

    Returns:
        The loss of each element.

    Examples:
        >>> float(gradtx.l2_loss(3.0, 1.0))
        2.0
    """
    return 0.5 * _of_one_shape(predictions, targets, "l2_loss") ** 2


def huber_loss(
    predictions: ArrayLike, targets: ArrayLike | None = None, *, delta: ArrayLike = 1.0
) -> Array:
    """A loss that is quadratic for a small error e, and linear for a large one.

        loss = e²/2 if |e| ≤ delta,   and else delta·(|e| − delta/2)

    Args:
        delta: The size of error at which it turns linear. It also bounds the gradient.

    Returns:
        The loss of each element.

    References:
        Huber, 1964, https://doi.org/10.1214/aoms/1177703732
    """
    error = _errors(predictions, targets, "huber_loss")
    # Unlike that of `jnp.clip`, this derivative is finite for an infinite error.
    error, bound = jnp.broadcast_arrays(error, jnp.asarray(delta, error.dtype))
    slope = jax.lax.clamp(-bound, error, bound)
    return slope * (error - slope / 2)


def log_cosh(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """A smooth counterpart of the Huber loss: log cosh(predictions − targets).

    Returns:
        The loss of each element.
    """
    error = _errors(predictions, targets, "log_cosh")
    size = jnp.where(error >= 0, error, -error)
    return size + jnp.log1p(jnp.exp(-2 * size)) - math.log(2)
