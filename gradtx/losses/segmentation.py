"""Losses on the overlap between predicted and true regions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradtx.losses.inputs import floats
from gradtx.numerics import safe_divide

_REDUCTIONS = {"mean": jnp.mean, "sum": jnp.sum, "none": lambda x, axis: x}


def dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    class_weights: ArrayLike | None = None,
    smooth: ArrayLike = 1.0,
    alpha: ArrayLike = 0.5,
    beta: ArrayLike = 0.5,
    apply_softmax: bool = True,
    reduction: str = "mean",
    ignore_background: bool = False,
    axis: Any = None,
) -> Array:
    """The soft Dice loss, or with other `alpha` and `beta` the Tversky loss.

        loss = 1 − (TP + smooth) / (TP + alpha·FP + beta·FN + smooth)

    TP, FP and FN are each class's expected true positives, false positives and false negatives.

    Args:
        predictions: Logits of shape (batch, ..., classes). One class goes through a sigmoid.
        targets: One-hot labels or probabilities, in the same shape.
        class_weights: A factor on each class's loss.
        alpha: The weight of false positives.
        beta: The weight of false negatives.
        reduction: How to combine the classes: `"mean"`, `"sum"` or `"none"`.
        axis: The spatial axes. The default is all but the first and the last.

    Returns:
        The loss of each example, or with `"none"` of each example and class.

    References:
        Milletari et al., 2016, https://arxiv.org/abs/1606.04797
        Salehi et al., 2017, https://arxiv.org/abs/1706.05721
    """
    x = floats(predictions, "dice_loss: predictions")
    y = jnp.asarray(targets, x.dtype)
    x, y = x[..., None] if x.ndim < y.ndim else x, y[..., None] if y.ndim < x.ndim else y
    if x.shape != y.shape:
        raise ValueError(f"dice_loss: targets have shape {y.shape}, but predictions {x.shape}.")
    if reduction not in _REDUCTIONS:
        raise ValueError(
            f"dice_loss: reduction must be one of {list(_REDUCTIONS)}, got {reduction!r}."
        )
    classes = x.shape[-1]
    if apply_softmax:
        x = jax.nn.sigmoid(x) if classes == 1 else jax.nn.softmax(x)
    elif classes > 1 and not isinstance(x, jax.core.Tracer) and abs(x.sum(-1) - 1).max() > 0.02:
        raise ValueError(
            "dice_loss: without apply_softmax, each pixel's predictions must sum to 1."
        )
    axis = tuple(range(1, x.ndim - 1)) if axis is None else axis
    hits, predicted, true = (x * y).sum(axis), x.sum(axis), y.sum(axis)
    misses = alpha * (predicted - hits) + beta * (true - hits)
    loss = safe_divide(misses, hits + misses + smooth)
    if class_weights is not None:
        if jnp.shape(class_weights) != (classes,):
            shape = jnp.shape(class_weights)
            raise ValueError(f"dice_loss: class_weights must have shape ({classes},), got {shape}.")
        loss = loss * class_weights
    reduce: Any = _REDUCTIONS[reduction]
    return reduce(loss[..., 1:] if ignore_background and classes > 1 else loss, axis=-1)


def multiclass_generalized_dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    smooth: ArrayLike = 1.0,
    apply_softmax: bool = True,
    ignore_background: bool = False,
) -> Array:
    """The mean `dice_loss`, with each class weighted by 1/(its area in the batch)².

    Args:
        predictions: Logits of shape (batch, ..., classes).
        targets: One-hot labels or probabilities, in the same shape.

    Returns:
        One number.

    References:
        Sudre et al., 2017, https://arxiv.org/abs/1707.03237
    """
    x = floats(predictions, "multiclass_generalized_dice_loss: predictions")
    y = jnp.asarray(targets, x.dtype)
    weights = 1 / (y.sum(range(y.ndim - 1)) ** 2 + 1e-7)
    return dice_loss(
        x,
        y,
        class_weights=weights / weights.mean(),
        smooth=smooth,
        apply_softmax=apply_softmax,
        ignore_background=ignore_background,
    ).mean()


def binary_dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    smooth: ArrayLike = 1.0,
    apply_sigmoid: bool = True,
) -> Array:
    """`dice_loss` for one region: 1 − (TP + smooth) / (TP + (FP + FN)/2 + smooth).

    Args:
        predictions: Logits of shape (batch, ...), with or without a last axis of length 1.
        targets: The region, as 0 and 1 or as probabilities.
        apply_sigmoid: Whether the predictions are logits, and not probabilities.

    Returns:
        The loss of each example.
    """
    x, y = jnp.asarray(predictions), jnp.asarray(targets)
    if x.ndim == y.ndim and x.shape[-1] != 1:
        x, y = x[..., None], y[..., None]
    return dice_loss(x, y, smooth=smooth, apply_softmax=apply_sigmoid)
