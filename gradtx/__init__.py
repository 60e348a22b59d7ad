"""Composable, meta-differentiable gradient transformations for JAX."""

from gradtx import dialects, meta, numerics, schedules, tree
from gradtx.combinators.accumulate import MultiSteps
from gradtx.combinators.adaption import adapt_learning_rate
from gradtx.combinators.chain import chain, named_chain
from gradtx.combinators.complex import split_real_and_imaginary
from gradtx.combinators.counts import count_per_leaf
from gradtx.combinators.guards import apply_if_finite, skip_large_updates, skip_not_finite
from gradtx.combinators.hyperparameters import (
    get_hyperparameter,
    hyperparameters,
    set_hyperparameter,
)
from gradtx.combinators.partition import freeze, masked, partition
from gradtx.core.apply import apply_updates
from gradtx.core.hyper import Decay, Hyper, Schedule, decay_rate, hyper, number
from gradtx.core.labels import by_path
from gradtx.core.module import data, static
from gradtx.core.rule import Leaf, Rule, Slot
from gradtx.core.state import State
from gradtx.core.transformation import GradientTransformation
from gradtx.interop import to_optax
from gradtx.optimizers.adam import adam, adamw, amsgrad
from gradtx.optimizers.classic import adadelta, adagrad, rmsprop, sgd
from gradtx.rules.adam import scale_by_adam, scale_by_amsgrad
from gradtx.rules.clipping import clip, clip_by_global_norm
from gradtx.rules.decay import add_decayed_weights
from gradtx.rules.moments import scale_by_adadelta, scale_by_rms, scale_by_rss, scale_by_stddev
from gradtx.rules.momentum import ema, trace
from gradtx.rules.scaling import (
    conjugate,
    identity,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
    set_to_zero,
)
from gradtx.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
)
from gradtx.tree import PyTree, global_norm

# The names that programs written for optax use in their annotations.
GradientTransformationExtraArgs = GradientTransformation
OptState = State
Params = PyTree
Updates = PyTree
ScalarOrSchedule = Hyper

__all__ = [
    "Decay",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "Hyper",
    "Leaf",
    "MultiSteps",
    "OptState",
    "Params",
    "Rule",
    "ScalarOrSchedule",
    "Schedule",
    "Slot",
    "State",
    "Updates",
    "adadelta",
    "adagrad",
    "adam",
    "adamw",
    "adapt_learning_rate",
    "add_decayed_weights",
    "amsgrad",
    "apply_if_finite",
    "apply_updates",
    "by_path",
    "chain",
    "clip",
    "clip_by_global_norm",
    "conjugate",
    "constant_schedule",
    "cosine_decay_schedule",
    "count_per_leaf",
    "data",
    "decay_rate",
    "dialects",
    "ema",
    "exponential_decay",
    "freeze",
    "get_hyperparameter",
    "global_norm",
    "hyper",
    "hyperparameters",
    "identity",
    "join_schedules",
    "linear_schedule",
    "masked",
    "meta",
    "named_chain",
    "number",
    "numerics",
    "partition",
    "rmsprop",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_amsgrad",
    "scale_by_learning_rate",
    "scale_by_rms",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_stddev",
    "schedules",
    "set_hyperparameter",
    "set_to_zero",
    "sgd",
    "skip_large_updates",
    "skip_not_finite",
    "split_real_and_imaginary",
    "static",
    "to_optax",
    "trace",
    "tree",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
]
