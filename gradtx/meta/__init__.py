"""Derivatives of training: unrolled, implicit, online, and by evolution strategies."""

from gradtx.docstrings import complete
from gradtx.meta.evolution import Estimate, antithetic_es, persistent_es
from gradtx.meta.minimum import at_minimum, implicit
from gradtx.meta.problem import Unrolled
from gradtx.meta.solvers import conjugate_gradient, neumann
from gradtx.meta.tuning import Tuned, online
from gradtx.meta.unconstrained import Learnable, learnable
from gradtx.meta.unrolling import unroll

__all__ = [
    "Estimate",
    "Learnable",
    "Tuned",
    "Unrolled",
    "antithetic_es",
    "at_minimum",
    "conjugate_gradient",
    "implicit",
    "learnable",
    "neumann",
    "online",
    "persistent_es",
    "unroll",
]


complete(
    globals(),
    batches="A tree of arrays with the steps on axis 0.",
    has_aux="Whether `loss_fn` also returns a tree of arrays to collect.",
    key="A PRNG key. Step t gets `jax.random.fold_in(key, t)`, and t goes on from `state`'s count.",
    loss_fn="`loss_fn(params, batch[, model_state][, key]) -> loss[, model_state][, aux]`.",
    model_state="Arrays that `loss_fn` itself updates, such as batch statistics.",
    params="The start. Float arrays are trained, and so are Python floats outside an Equinox or "
    "NNX module. Other leaves stay as they are.",
    state="The optimizer's state to start from. The default is `tx.init(params)`.",
    steps="The number of steps, if there is no data. `batch` is then `None`.",
    tx="A transformation of gradtx's or optax's, or the result of `learnable`. A link that takes "
    "`value`, `grad`, `value_fn`, `obj_fn` or `grad_fn` is given them.",
)
