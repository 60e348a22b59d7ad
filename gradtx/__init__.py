"""Composable, meta-differentiable gradient transformations for JAX."""

from typing import TYPE_CHECKING

from gradtx import dialects, meta, numerics, projections, schedules, tree
from gradtx.combinators.accumulate import MultiSteps
from gradtx.combinators.adaption import adapt_learning_rate
from gradtx.combinators.backtracking import scale_by_backtracking_linesearch
from gradtx.combinators.chain import chain, named_chain
from gradtx.combinators.complex import split_real_and_imaginary
from gradtx.combinators.conditional import conditionally_mask, conditionally_transform
from gradtx.combinators.counts import count_per_leaf
from gradtx.combinators.flat import flatten
from gradtx.combinators.functions import stateless, stateless_with_tree_map, with_extra_args_support
from gradtx.combinators.galore import scale_by_galore
from gradtx.combinators.grafting import cautious, graft
from gradtx.combinators.guards import apply_if_finite, skip_large_updates, skip_not_finite
from gradtx.combinators.hyperparameters import (
    get_hyperparameter,
    hyperparameters,
    set_hyperparameter,
)
from gradtx.combinators.linesearch import value_and_grad_from_state
from gradtx.combinators.lookahead import lookahead
from gradtx.combinators.mechanic import mechanize
from gradtx.combinators.monitoring import measure_with_ema, monitor, snapshot
from gradtx.combinators.partition import (
    freeze,
    masked,
    multi_transform,
    partition,
    selective_transform,
)
from gradtx.combinators.sam import sam
from gradtx.combinators.schedule_free import schedule_free, schedule_free_eval_params
from gradtx.combinators.sharding import across_shards, shard_state
from gradtx.combinators.sophia import hutchinson_estimator_diag_hessian
from gradtx.combinators.storage import offload_state, quantize_state, stochastic_rounding
from gradtx.combinators.zoom import scale_by_zoom_linesearch
from gradtx.core.apply import apply_updates
from gradtx.core.leaf import Leaf
from gradtx.core.module.base import data, static
from gradtx.core.module.fields import decay_rate, hyper, number
from gradtx.core.module.hyper import Decay, Hyper, Schedule
from gradtx.core.paired import LookaheadParams
from gradtx.core.rule import Rule
from gradtx.core.state import State
from gradtx.core.step import apply_gradients
from gradtx.core.storage.slots import Slot
from gradtx.core.transformation import GradientTransformation
from gradtx.core.trees.labels import by_path
from gradtx.interop import convert_state, from_optax, from_torch, to_optax
from gradtx.optax_names import explain_absent_names
from gradtx.optimizers.adam import adam, adamw, amsgrad, nadam, nadamw, radam
from gradtx.optimizers.adam_variants import adabelief, adamax, adamaxw, adan, ademamix, adopt, yogi
from gradtx.optimizers.classic import adadelta, adagrad, rmsprop, sgd
from gradtx.optimizers.curvature import lbfgs, normalize, sophia
from gradtx.optimizers.layerwise import adafactor, fromage, lamb, lars, novograd, sm3
from gradtx.optimizers.matrices import galore, muon, shampoo, soap
from gradtx.optimizers.noisy import dpsgd, noisy_sgd
from gradtx.optimizers.optimistic import (
    optimistic_adam,
    optimistic_adam_v2,
    optimistic_gradient_descent,
)
from gradtx.optimizers.rate_free import (
    dadapt_adamw,
    madgrad,
    polyak_sgd,
    prodigy,
    schedule_free_adamw,
    schedule_free_sgd,
)
from gradtx.optimizers.signs import lion, rprop, sign_sgd, signum
from gradtx.rules.adam import scale_by_adam, scale_by_amsgrad, scale_by_radam
from gradtx.rules.adam_variants import (
    scale_by_adamax,
    scale_by_adan,
    scale_by_ademamix,
    scale_by_adopt,
    scale_by_belief,
    scale_by_yogi,
)
from gradtx.rules.clipping import (
    adaptive_grad_clip,
    clip,
    clip_by_block_rms,
    clip_by_global_norm,
    normalize_by_update_norm,
    zero_nans,
)
from gradtx.rules.decay import add_decayed_weights
from gradtx.rules.dual_averaging import scale_by_madgrad
from gradtx.rules.factored import scale_by_factored_rms, scale_by_sm3
from gradtx.rules.layerwise import (
    centralize,
    scale_by_novograd,
    scale_by_param_block_norm,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)
from gradtx.rules.lbfgs import scale_by_lbfgs
from gradtx.rules.matrices import DimensionNumbers
from gradtx.rules.moments import scale_by_adadelta, scale_by_rms, scale_by_rss, scale_by_stddev
from gradtx.rules.momentum import apply_every, ema, scale_by_optimistic_gradient, trace
from gradtx.rules.muon import scale_by_muon
from gradtx.rules.noise import (
    add_noise,
    differentially_private_aggregate,
    per_example_global_norm_clip,
    per_example_layer_norm_clip,
)
from gradtx.rules.parameters import average_params, keep_params_nonnegative
from gradtx.rules.plateau import reduce_on_plateau
from gradtx.rules.rate_free import scale_by_distance_over_gradients, scale_by_polyak
from gradtx.rules.scaling import (
    conjugate,
    identity,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
    set_to_zero,
)
from gradtx.rules.shampoo import scale_by_shampoo, scale_by_soap
from gradtx.rules.signs import scale_by_lion, scale_by_rprop, scale_by_sign
from gradtx.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    warmup_inverse_sqrt_schedule,
    warmup_stable_decay_schedule,
)
from gradtx.summaries.overview import summary
from gradtx.summaries.table import Summary
from gradtx.tree import PyTree, global_norm, incremental_update, periodic_update
from gradtx.tree.sparse import SparseRows

# The names that programs written for optax use in their annotations.
GradientTransformationExtraArgs = GradientTransformation
OptState = State
Params = PyTree
Updates = PyTree
ScalarOrSchedule = Hyper
MuonDimensionNumbers = GaLoreDimensionNumbers = DimensionNumbers

# Type checkers would take a `__getattr__` to mean that every name exists.
if not TYPE_CHECKING:
    __getattr__ = explain_absent_names(__name__)

__all__ = [
    "Decay",
    "DimensionNumbers",
    "GaLoreDimensionNumbers",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "Hyper",
    "Leaf",
    "LookaheadParams",
    "MultiSteps",
    "MuonDimensionNumbers",
    "OptState",
    "Params",
    "Rule",
    "ScalarOrSchedule",
    "Schedule",
    "Slot",
    "SparseRows",
    "State",
    "Summary",
    "Updates",
    "across_shards",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "adapt_learning_rate",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "ademamix",
    "adopt",
    "amsgrad",
    "apply_every",
    "apply_gradients",
    "apply_if_finite",
    "apply_updates",
    "average_params",
    "by_path",
    "cautious",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "conditionally_mask",
    "conditionally_transform",
    "conjugate",
    "constant_schedule",
    "convert_state",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "count_per_leaf",
    "dadapt_adamw",
    "data",
    "decay_rate",
    "dialects",
    "differentially_private_aggregate",
    "dpsgd",
    "ema",
    "exponential_decay",
    "flatten",
    "freeze",
    "from_optax",
    "from_torch",
    "fromage",
    "galore",
    "get_hyperparameter",
    "global_norm",
    "graft",
    "hutchinson_estimator_diag_hessian",
    "hyper",
    "hyperparameters",
    "identity",
    "incremental_update",
    "join_schedules",
    "keep_params_nonnegative",
    "lamb",
    "lars",
    "lbfgs",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "lookahead",
    "madgrad",
    "masked",
    "measure_with_ema",
    "mechanize",
    "meta",
    "monitor",
    "multi_transform",
    "muon",
    "nadam",
    "nadamw",
    "named_chain",
    "noisy_sgd",
    "normalize",
    "normalize_by_update_norm",
    "novograd",
    "number",
    "numerics",
    "offload_state",
    "optimistic_adam",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "partition",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "periodic_update",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "prodigy",
    "projections",
    "quantize_state",
    "radam",
    "reduce_on_plateau",
    "rmsprop",
    "rprop",
    "sam",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_amsgrad",
    "scale_by_backtracking_linesearch",
    "scale_by_belief",
    "scale_by_distance_over_gradients",
    "scale_by_factored_rms",
    "scale_by_galore",
    "scale_by_lbfgs",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_madgrad",
    "scale_by_muon",
    "scale_by_novograd",
    "scale_by_optimistic_gradient",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_polyak",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_shampoo",
    "scale_by_sign",
    "scale_by_sm3",
    "scale_by_soap",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_by_zoom_linesearch",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "schedules",
    "selective_transform",
    "set_hyperparameter",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "shampoo",
    "shard_state",
    "sign_sgd",
    "signum",
    "skip_large_updates",
    "skip_not_finite",
    "sm3",
    "snapshot",
    "soap",
    "sophia",
    "split_real_and_imaginary",
    "stateless",
    "stateless_with_tree_map",
    "static",
    "stochastic_rounding",
    "summary",
    "to_optax",
    "trace",
    "tree",
    "value_and_grad_from_state",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_inverse_sqrt_schedule",
    "warmup_stable_decay_schedule",
    "with_extra_args_support",
    "yogi",
    "zero_nans",
]
