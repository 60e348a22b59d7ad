"""A normal distribution with independent elements."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class multi_normal:
    """A multivariate normal distribution with a diagonal covariance.

        x = loc + exp(log_scale)·ε, where ε is standard normal

    Args:
        loc: The mean of each element.
        log_scale: The logarithm of each element's standard deviation. It broadcasts with `loc`.

    Examples:
        >>> round(float(gradtx.multi_normal(jnp.zeros(2), 0.0).log_prob(jnp.zeros(2))), 3)
        -1.838
    """

    def __init__(self, loc: ArrayLike, log_scale: ArrayLike) -> None:
        self.loc, self.log_scale = jnp.asarray(loc), jnp.asarray(log_scale)
        self.params = [self.loc, self.log_scale]
        self.event_shape = jnp.broadcast_shapes(self.loc.shape, self.log_scale.shape)

    def sample(self, shape: Sequence[int], key: Array) -> Array:
        """Draws samples, which are differentiable in `loc` and `log_scale`.

        Args:
            shape: The leading axes of the result.
            key: A random key.

        Returns:
            An array of shape `(*shape, *event_shape)`.
        """
        noise = jax.random.normal(key, (*shape, *self.event_shape))
        return self.loc + jnp.exp(self.log_scale) * noise

    def log_prob(self, x: ArrayLike) -> Array:
        """The logarithm of the density.

        Args:
            x: One sample, or a batch of them along leading axes.

        Returns:
            A number for each sample.
        """
        each = jax.scipy.stats.norm.logpdf((x - self.loc) * jnp.exp(-self.log_scale))
        return (each - self.log_scale).sum(range(-len(self.event_shape), 0))
