"""Sonnet 2's optimizers."""

from typing import Any

from gradtx.core.hyper import Hyper
from gradtx.core.link import Node
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation
from gradtx.optimizers.recipe import Links, recipe
from gradtx.rules.moments import scale_by_rms, scale_by_stddev
from gradtx.rules.momentum import trace
from gradtx.rules.scaling import ScaleByLearningRate

__all__ = ["rmsprop"]


class _InputChecks(GradientTransformation):
    """Refuses what Sonnet refuses: no parameters, and a gradient of another dtype."""

    takes_rows = True

    def start(self, scope: Scope) -> Any:
        # `optax.tree_map_params` probes with a leafless object of its own, which must pass.
        is_container = isinstance(scope.layout.tree, dict | list | tuple | None)
        if is_container and all(leaf is None for leaf in scope.layout.leaves):
            raise scope.error("the params are empty.")

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        for i in grads.keys() - scope.rows.keys():
            given, wanted = scope.dtypes[i]
            if given != wanted:
                raise scope.error(
                    f"the gradient of {scope.layout.describe(i)} has dtype {given}, "
                    f"but the parameter has dtype {wanted}."
                )
        return grads


@recipe(epsilon="scale_by_rms.eps scale_by_stddev.eps", momentum="trace.decay")
def rmsprop(
    learning_rate: Hyper,
    decay: Hyper = 0.9,
    momentum: Hyper = None,
    epsilon: Hyper = 1e-10,
    centered: bool = False,
) -> Links:
    """`snt.optimizers.RMSProp`: b ← μ·b + lr·g/√(v + ε), and the step is −b.

    With `centered`, v is the moving variance. `momentum=None` gives the numbers of Sonnet's 0 and
    keeps no buffer.
    """
    return [
        _InputChecks(),
        (scale_by_stddev if centered else scale_by_rms)(decay, epsilon),
        ScaleByLearningRate(learning_rate),
        None if momentum is None else trace(momentum),
    ]
