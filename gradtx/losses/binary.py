"""Losses for two classes, with one score for each example."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradtx.losses.inputs import beside, floats, weighted


def _by_sign(x: Array, y: Array) -> tuple[Array, Array]:
    """|x|, and the label's weight on the class that x does not predict.

    Each side of 0 is an exact formula, so derivatives of every order are right at 0 too.
    """
    return jnp.where(x >= 0, x, -x), jnp.where(x >= 0, 1 - y, y)


def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """The cross-entropy of independent yes-or-no predictions.

        loss = −y·log σ(x) − (1 − y)·log σ(−x)

    Args:
        logits: The log-odds x of each "yes".
        labels: The probability y of each "yes". Bools and integers will do.

    Returns:
        The loss of each element.

    Examples:
        >>> print(gradtx.sigmoid_binary_cross_entropy(jnp.array([0.0, jnp.inf]), 1).round(3))
        [0.693 0.   ]
    """
    x = floats(logits, "sigmoid_binary_cross_entropy: logits")
    size, wrong = _by_sign(x, beside(x, labels, "sigmoid_binary_cross_entropy: labels"))
    return weighted(wrong, size) + jnp.log1p(jnp.exp(-size))


def sigmoid_focal_loss(
    logits: ArrayLike, labels: ArrayLike, *, alpha: ArrayLike | None = None, gamma: ArrayLike = 2.0
) -> Array:
    """Binary cross-entropy that gives less weight to the examples that are already right.

        loss = (1 − pₜ)^gamma · cross-entropy,   pₜ = y·σ(x) + (1 − y)·σ(−x)

    Args:
        logits: The log-odds x of each "yes".
        labels: The probability y of each "yes".
        alpha: If given, the weight of a "yes". That of a "no" is 1 − alpha.
        gamma: The strength of the focusing. With 0 this is plain cross-entropy.

    Returns:
        The loss of each element.

    References:
        Lin et al., 2017, https://arxiv.org/abs/1708.02002
    """
    x = floats(logits, "sigmoid_focal_loss: logits")
    y = beside(x, labels, "sigmoid_focal_loss: labels")
    size, wrong = _by_sign(x, y)
    odds, is_right = jnp.exp(-size), wrong == 0
    # In logs, since a power of a probability that underflows has no finite derivative.
    miss = jnp.log(jnp.where(is_right, 1, wrong + (1 - wrong) * odds))
    miss = jnp.where(is_right, -jnp.minimum(size, 1e30), miss) - jnp.log1p(odds)
    loss = jnp.exp(gamma * miss) * sigmoid_binary_cross_entropy(x, y)
    return loss if alpha is None else (alpha * y + (1 - alpha) * (1 - y)) * loss


def _margin(outputs: ArrayLike, targets: ArrayLike, name: str) -> Array:
    x = floats(jnp.asarray(outputs) * 1.0, f"{name}: predictor_outputs")
    return x * beside(x, targets, f"{name}: targets")


def hinge_loss(predictor_outputs: ArrayLike, targets: ArrayLike) -> Array:
    """The loss of a support vector machine: max(0, 1 − x·y).

    Args:
        targets: Each class y, as −1 or 1.

    Returns:
        The loss of each element.
    """
    return jnp.maximum(0, 1 - _margin(predictor_outputs, targets, "hinge_loss"))


def perceptron_loss(predictor_outputs: ArrayLike, targets: ArrayLike) -> Array:
    """The loss that the perceptron minimizes: max(0, −x·y).

    Args:
        targets: Each class y, as −1 or 1.

    Returns:
        The loss of each element.
    """
    return jnp.maximum(0, -_margin(predictor_outputs, targets, "perceptron_loss"))


def sparsemax_loss(logits: ArrayLike, labels: ArrayLike) -> Array:
    """The binary sparsemax loss, a hinge with a quadratic corner.

        loss = 0 if z ≥ 1,   (1 − z)²/4 if |z| < 1,   −z if z ≤ −1

    z is the logit for a label of 1, and its negative for a label of 0.

    Args:
        labels: Each class, as 0 or 1.

    Returns:
        The loss of each element.

    References:
        Martins and Astudillo, 2016, https://arxiv.org/abs/1602.02068
    """
    x = floats(jnp.asarray(logits) * 1.0, "sparsemax_loss: logits")
    z = jnp.where(beside(x, labels, "sparsemax_loss: labels") != 0, -x, x)
    # Clipped, or the square on the side that is not taken could overflow.
    return jnp.where(z >= 1, z, jax.nn.sparse_plus(jnp.where(abs(z) > 1, jnp.sign(z), z)))
