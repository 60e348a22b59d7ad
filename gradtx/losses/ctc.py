"""Connectionist temporal classification."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradtx.losses.inputs import floats, log_softmax


def ctc_loss_with_forward_probs(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
) -> tuple[Array, Array, Array]:
    """`ctc_loss`, with the log-probabilities of its forward algorithm.

    Args:
        logits: Scores of shape (batch, frames, classes).
        labels: Class numbers of shape (batch, length), with any padding at the end.

    Returns:
        The loss of each sequence, and two arrays by frame and sequence: the log-probability of
        being in a blank after n labels, for n from 0 to `length`, and that of being in label n. At
        the last frame, the first includes being in the nth label.

    References:
        Graves et al., 2006, https://doi.org/10.1145/1143844.1143891
    """
    x, y = floats(logits, "ctc_loss: logits"), jnp.asarray(labels)
    skipped, unused = jnp.asarray(logit_paddings, bool), jnp.asarray(label_paddings, bool)
    if (x.ndim, y.ndim, skipped.shape, unused.shape, y.shape[:1]) != (
        3,
        2,
        x.shape[:2],
        y.shape,
        x.shape[:1],
    ):
        raise ValueError(
            "ctc_loss: the shapes must be (batch, frames, classes), (batch, frames), and twice "
            f"(batch, length), got {x.shape}, {skipped.shape}, {y.shape} and {unused.shape}."
        )
    log_p = log_softmax(jnp.where(skipped[..., None], 0, x), (2,))
    log_p = jnp.where(log_p == -jnp.inf, log_epsilon, log_p)
    with_blank = jnp.pad(y, ((0, 0), (1, 0)), constant_values=blank_id % x.shape[2])
    one_hot = jax.nn.one_hot(with_blank, x.shape[2], dtype=x.dtype)
    by_frame = jnp.einsum("btk,bnk->tbn", log_p, one_hot, precision="highest")
    # Two equal labels need a blank between them.
    direct = jnp.where(y[:, 1:] == y[:, :-1], log_epsilon, 0).astype(x.dtype)

    def after_label(blank: Array, label: Array) -> Array:
        return jnp.concatenate([blank[:, :1], jnp.logaddexp(blank[:, 1:], label)], 1)

    def step(old: Any, frame: Any) -> tuple[Any, Any]:
        (blank, label), (scores, is_padding) = old, frame
        entering = after_label(blank[:, :-1], label[:, :-1] + direct)
        blank = jnp.where(is_padding, blank, after_label(blank, label) + scores[:, :1])
        label = jnp.where(is_padding, label, jnp.logaddexp(entering, label) + scores[:, 1:])
        return (blank, label), (blank, label)

    never = jnp.full(with_blank.shape, log_epsilon, x.dtype)
    start: Any = never.at[:, 0].set(0), never[:, 1:]
    last, (blanks, emitted) = jax.lax.scan(step, start, (by_frame, skipped.T[..., None]))
    ends = after_label(*last)
    is_end = jnp.arange(ends.shape[1]) == (~unused).sum(1, keepdims=True)
    loss = -jnp.where(is_end, ends, 0).sum(1)
    # Rounding can take a certain sequence just below 0.
    loss -= jax.lax.stop_gradient(jnp.minimum(loss, 0))
    return loss, jnp.minimum(blanks.at[-1].set(ends), 0), jnp.minimum(emitted, 0)


def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
) -> Array:
    """The loss for a sequence whose alignment with the input frames is unknown.

        loss = −log Σ over alignments of Πₜ softmax(logitsₜ)[the alignment's class at frame t]

    An alignment is any sequence that gives the labels once repeats are merged and blanks removed.

    Args:
        logits: Scores of shape (batch, frames, classes).
        labels: Class numbers of shape (batch, length), with any padding at the end.

    Returns:
        The loss of each sequence.

    References:
        Graves et al., 2006, https://doi.org/10.1145/1143844.1143891
    """
    arguments = logits, logit_paddings, labels, label_paddings
    return ctc_loss_with_forward_probs(*arguments, blank_id=blank_id, log_epsilon=log_epsilon)[0]
