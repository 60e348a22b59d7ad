"""Sonnet 2's optimizers."""

from typing import Any

from gradtx.core.context import Context
from gradtx.core.protocol import Node
from gradtx.core.transformation import GradientTransformation
from gradtx.core.trees.layout import Leaves
from gradtx.numerics import working_dtype
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.moments import scale_by_rms, scale_by_stddev
from gradtx.rules.momentum import trace
from gradtx.rules.scaling import ScaleByLearningRate
from gradtx.typing import ScalarOrSchedule

__all__ = ["rmsprop"]


class _InputChecks(GradientTransformation):
    """Refuses what Sonnet refuses: no parameters, and a gradient of another dtype."""

    supports_sparse = True

    def init_state(self, ctx: Context) -> Any:
        # `optax.tree_map_params` probes with a leafless object of its own, which must pass.
        is_container = isinstance(ctx.plan.layout.tree, dict | list | tuple | None)
        if is_container and all(leaf is None for leaf in ctx.plan.layout.leaves):
            raise ctx.plan.error("the params are empty.")

    def compute_updates(self, grads: Leaves, node: Node, ctx: Context) -> Leaves:
        for i in grads.keys() - ctx.sparse.keys():
            given = ctx.inputs[i].dtype
            wanted = working_dtype(given) if ctx.params is None else ctx.plan.layout.leaves[i].dtype
            if given != wanted:
                raise ctx.plan.error(
                    f"the gradient of {ctx.plan.layout.describe(i)} has dtype {given}, "
                    f"but the parameter has dtype {wanted}."
                )
        return grads


@recipe(epsilon="scale_by_rms.eps scale_by_stddev.eps", momentum="trace.decay")
def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: ScalarOrSchedule = 0.9,
    momentum: ScalarOrSchedule | None = None,
    epsilon: ScalarOrSchedule = 1e-10,
    centered: bool = False,
) -> Links:
    """`snt.optimizers.RMSProp`: b ← momentum·b + learning_rate·g/√(v + epsilon), and update = −b.

    Args:
        learning_rate: The step size: a number or a schedule.
        decay: The decay rate of v, the moving average of g².
        momentum: The decay rate of b. `None` gives the numbers of Sonnet's 0, and keeps no buffer.
        epsilon: A small number that keeps the divisor above 0.
        centered: Whether v is the moving variance instead.

    References:
        Tieleman and Hinton, 2012, "Neural Networks for Machine Learning", lecture 6
    """
    return [
        _InputChecks(),
        (scale_by_stddev if centered else scale_by_rms)(decay, epsilon),
        ScaleByLearningRate(learning_rate),
        None if momentum is None else trace(momentum),
    ]
