"""Derivatives of training: unrolled, recorded, implicit, online, and by evolution strategies."""

from gradtx.docstrings import complete
from gradtx.meta.checking import GradientCheck, check_gradient
from gradtx.meta.converged import implicit
from gradtx.meta.evolution import Estimate, antithetic_es, persistent_es
from gradtx.meta.minimum import at_fixed_point, at_minimum
from gradtx.meta.problem import Unrolled
from gradtx.meta.recording import Recording, record
from gradtx.meta.roots import Status
from gradtx.meta.scanning import scan
from gradtx.meta.solvers import conjugate_gradient, gmres, neumann
from gradtx.meta.tuning import Tuned, online
from gradtx.meta.unconstrained import Learnable, learnable
from gradtx.meta.unrolling import unroll

__all__ = [
    "Estimate",
    "GradientCheck",
    "Learnable",
    "Recording",
    "Status",
    "Tuned",
    "Unrolled",
    "antithetic_es",
    "at_fixed_point",
    "at_minimum",
    "check_gradient",
    "conjugate_gradient",
    "gmres",
    "implicit",
    "learnable",
    "neumann",
    "online",
    "persistent_es",
    "record",
    "scan",
    "unroll",
]


complete(
    globals(),
    adjoint_clip="The largest norm of the adjoint, which is the cotangent that the reverse pass "
    "carries. A longer one is scaled down, which biases the gradient.",
    adjoint_decay="A factor on the adjoint at each step back, so that early steps count less.",
    batches="A tree of arrays with the steps on axis 0.",
    has_aux="Whether `loss_fn` also returns a tree of arrays to collect.",
    hyper="Any pytree of floats to learn, which `loss_fn` gets as its last argument.",
    key="A PRNG key. Step t gets `jax.random.fold_in(key, t)`, and t goes on from `state`'s count.",
    loss_fn="`loss_fn(params, batch[, model_state][, key]) -> loss[, model_state][, aux]`.",
    memory_budget="The bytes that a reverse pass may take on each device besides its inputs and "
    "results, for each element of a `vmap`. More memory means fewer steps to replay.",
    model_state="Arrays that `loss_fn` itself updates, such as batch statistics.",
    params="The start. Float arrays are trained, and so are Python floats outside an Equinox or "
    "NNX module. Other leaves stay as they are.",
    report_adjoint="A function that each reverse pass calls on the host, with the adjoint's norm "
    "at the start of each step, before any decay or clipping there.",
    state="The optimizer's state to start from. The default is `tx.init(params)`.",
    steps="The number of steps, if there is no data. `batch` is then `None`.",
    truncate="Differentiate only this many last steps. The start, and earlier steps and their "
    "outputs, count as constants.",
    tx="A transformation of gradtx's or optax's, or the result of `learnable`. A link that takes "
    "`value`, `grad`, `value_fn`, `obj_fn` or `grad_fn` is given them.",
)
