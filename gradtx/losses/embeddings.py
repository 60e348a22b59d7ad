"""Losses on the distances and angles between vectors."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradtx.losses.inputs import Axis, beside, floats, masked, shifted
from gradtx.numerics import safe_power


def _inverse_norm(x: Array, axis: Axis, floor: ArrayLike, keepdims: bool = False) -> Array:
    """1/√max(‖x‖², floor), and 0 if that is 1/0."""
    squares = jnp.maximum((x * x).sum(axis, keepdims=keepdims), floor)
    return jnp.where(squares == 0, 0, jax.lax.rsqrt(jnp.where(squares == 0, 1, squares)))


def cosine_similarity(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: ArrayLike = 0.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> Array:
    """The cosine of the angle between two vectors: ⟨x, y⟩ / (‖x‖·‖y‖), and 0 if either is 0.

    Args:
        predictions: The vectors x.
        targets: The vectors y.
        epsilon: The least value of each squared norm.
        axis: The axes within one vector.
        where: Which elements to include.

    Returns:
        The similarity of each pair, without `axis`.
    """
    x, y = (
        floats(predictions, "cosine_similarity: predictions"),
        floats(targets, "cosine_similarity: targets"),
    )
    mask = None if where is None else jnp.asarray(where, bool)
    x, y = jnp.broadcast_arrays(masked(x, mask), masked(y, mask))
    return (x * y).sum(axis) * _inverse_norm(x, axis, epsilon) * _inverse_norm(y, axis, epsilon)


def cosine_distance(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: ArrayLike = 0.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> Array:
    """One less the cosine of the angle between two vectors: 1 − ⟨x, y⟩ / (‖x‖·‖y‖).

    Args:
        predictions: The vectors x.
        targets: The vectors y.
        epsilon: The least value of each squared norm.
        axis: The axes within one vector.
        where: Which elements to include.

    Returns:
        The distance of each pair, without `axis`.
    """
    return 1 - cosine_similarity(predictions, targets, epsilon=epsilon, axis=axis, where=where)


def ntxent(embeddings: ArrayLike, labels: ArrayLike, temperature: ArrayLike = 0.07) -> Array:
    """SimCLR's contrastive loss, the normalized temperature-scaled cross-entropy.

        loss = the mean, over pairs i ≠ j with one label, of −log(eˢⁱʲ / (eˢⁱʲ + Σₖ eˢⁱᵏ))

    s is the cosine similarity over `temperature`, and k runs over the examples with other labels.

    Args:
        embeddings: A matrix with a row for each example.
        labels: A label for each example. Those that share one are pulled together.
        temperature: What the similarities are divided by.

    Returns:
        One number, which is 0 if no two examples share a label.

    References:
        Chen et al., 2020, https://arxiv.org/abs/2002.05709
    """
    x, y = floats(embeddings, "ntxent: embeddings"), jnp.asarray(labels)
    if x.ndim != 2 or y.shape != x.shape[:1]:
        raise ValueError(
            f"ntxent: embeddings must be (examples, features) and labels (examples,), got shapes "
            f"{x.shape} and {y.shape}."
        )
    unit = x * _inverse_norm(x, -1, jnp.finfo(x.dtype).eps, keepdims=True)
    precision = "highest" if x.dtype == jnp.result_type(embeddings) else None
    scores = jnp.matmul(unit, unit.T, precision=precision) / temperature
    others = y[:, None] != y[None]
    pairs = ~others & ~jnp.eye(len(y), dtype=bool)
    top, normalizer = shifted(scores, (1,), others)
    rivals = jnp.maximum(top, -1e30) + normalizer
    return masked(jax.nn.softplus(rivals - scores), pairs).sum() / jnp.maximum(pairs.sum(), 1)


def triplet_margin_loss(
    anchors: ArrayLike,
    positives: ArrayLike,
    negatives: ArrayLike,
    axis: int = -1,
    norm_degree: ArrayLike = 2,
    margin: ArrayLike = 1.0,
    eps: ArrayLike = 1e-6,
) -> Array:
    """Asks each anchor to be nearer to its positive than to its negative, by a margin.

        loss = max(d(anchor, positive) − d(anchor, negative) + margin, 0)
        d(x, y) = (Σᵢ |xᵢ − yᵢ|ᵖ + eps)^(1/p)

    Args:
        anchors: The embeddings to compare with.
        positives: Embeddings that should be near them.
        negatives: Embeddings that should be far from them.
        axis: The axis within one embedding.
        norm_degree: The order p of the norm.
        margin: By how much the distances should differ.
        eps: It is added inside the root.

    Returns:
        The loss of each triplet, without `axis`.

    References:
        Balntas et al., 2016, https://doi.org/10.5244/C.30.119
    """
    x = floats(anchors, "triplet_margin_loss: anchors")

    def distance(other: ArrayLike, name: str) -> Array:
        gap = x - beside(x, floats(other, name), name)
        return safe_power((abs(gap) ** norm_degree).sum(axis) + eps, 1 / norm_degree)

    near = distance(positives, "triplet_margin_loss: positives")
    return jnp.maximum(near - distance(negatives, "triplet_margin_loss: negatives") + margin, 0)
