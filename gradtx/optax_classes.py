"""optax's state classes, for hand-written transformations and for reading optax's states.

gradtx's own transformations keep a `State`. `isinstance` takes that for each class whose
counterpart is in it, since it has the same attributes.
"""

# A field named `count` hides the method of a tuple.
# mypy: disable-error-code="assignment"

from collections import namedtuple
from typing import Any

MaskedNode: Any = type(None)
"""gradtx has `None` in the place of a masked leaf, so `MaskedNode()` is `None`."""

EmptyState = namedtuple("EmptyState", "")
AdaptiveGradClipState = AddDecayedWeightsState = ClipByGlobalNormState = ClipState = EmptyState
NonNegativeParamsState = NormalizeState = ScaleByTrustRatioState = ScaleState = EmptyState

MaskedState = namedtuple("MaskedState", "inner_state")
PartitionState = namedtuple("PartitionState", "inner_states")
MultiTransformState = PartitionState
SplitRealAndImaginaryState = namedtuple("SplitRealAndImaginaryState", "inner_state")
ZoomLinesearchInfo = namedtuple(
    "ZoomLinesearchInfo", "num_linesearch_steps decrease_error curvature_error"
)

AddNoiseState = namedtuple("AddNoiseState", "count rng_key")
ApplyEvery = namedtuple("ApplyEvery", "count grad_acc")
ApplyIfFiniteState = namedtuple(
    "ApplyIfFiniteState", "notfinite_count last_finite total_notfinite inner_state"
)
COCOBState = namedtuple(
    "COCOBState", "init_particles cumulative_gradients scale subgradients reward"
)
ConditionallyMaskState = namedtuple("ConditionallyMaskState", "step inner_state")
ConditionallyTransformState = namedtuple("ConditionallyTransformState", "inner_state step")
DAdaptAdamWState = namedtuple(
    "DAdaptAdamWState", "exp_avg exp_avg_sq grad_sum estim_lr numerator_weighted count"
)
DifferentiallyPrivateAggregateState = namedtuple("DifferentiallyPrivateAggregateState", "rng_key")
DoGState = namedtuple("DoGState", "is_init_step init_params max_dist sum_sq_norm_grads")
DoWGState = namedtuple("DoWGState", "init_params weighted_sq_norm_grads estim_sq_dist")
EmaState = namedtuple("EmaState", "count ema")
FactoredState = namedtuple("FactoredState", "count v_row v_col v")
GaLoreState = namedtuple("GaLoreState", "count base_optimizer_state projector")
HutchinsonState = namedtuple("HutchinsonState", "key")
InjectHyperparamsState = namedtuple("InjectHyperparamsState", "count hyperparams inner_state")
InjectStatefulHyperparamsState = namedtuple(
    "InjectStatefulHyperparamsState", "count hyperparams hyperparams_states inner_state"
)
LookaheadState = namedtuple("LookaheadState", "fast_state steps_since_sync")
MadgradState = namedtuple("MadgradState", "count grad_sum_sq s x0")
MechanicState = namedtuple("MechanicState", "base_optimizer_state count r m v s x0")
MomoAdamState = namedtuple("MomoAdamState", "exp_avg exp_avg_sq barf gamma lb count")
MomoState = namedtuple("MomoState", "exp_avg barf gamma lb count")
MonitorState = namedtuple("MonitorState", "measurements measure_states")
MultiStepsState = namedtuple(
    "MultiStepsState", "mini_step gradient_step inner_opt_state acc_grads skip_state", defaults=[()]
)
MuonState = namedtuple("MuonState", "count mu ns_coeffs")
ProdigyState = namedtuple(
    "ProdigyState", "exp_avg exp_avg_sq grad_sum params0 estim_lr numerator_weighted count"
)
ReduceLROnPlateauState = namedtuple(
    "ReduceLROnPlateauState", "scale best_value plateau_count cooldown_count count avg_value"
)
SAMState = namedtuple("SAMState", "steps_since_sync opt_state adv_state cache")
ScaleByAdaDeltaState = namedtuple("ScaleByAdaDeltaState", "e_g e_x")
ScaleByAdamState = namedtuple("ScaleByAdamState", "count mu nu")
ScaleByAdanState = namedtuple("ScaleByAdanState", "m v n g t")
ScaleByAdemamixState = namedtuple("ScaleByAdemamixState", "count count_m2 m1 m2 nu")
ScaleByAmsgradState = namedtuple("ScaleByAmsgradState", "count mu nu nu_max")
ScaleByBacktrackingLinesearchState = namedtuple(
    "ScaleByBacktrackingLinesearchState", "learning_rate value grad info"
)
ScaleByBeliefState = namedtuple("ScaleByBeliefState", "count mu nu")
ScaleByLBFGSState = namedtuple(
    "ScaleByLBFGSState",
    "count params updates diff_params_memory diff_updates_memory weights_memory",
)
ScaleByLionState = namedtuple("ScaleByLionState", "count mu")
ScaleByNovogradState = namedtuple("ScaleByNovogradState", "count mu nu")
ScaleByRStdDevState = namedtuple("ScaleByRStdDevState", "mu nu")
ScaleByRmsState = namedtuple("ScaleByRmsState", "nu")
ScaleByRpropState = namedtuple("ScaleByRpropState", "step_sizes prev_updates")
ScaleByRssState = namedtuple("ScaleByRssState", "sum_of_squares")
ScaleBySM3State = namedtuple("ScaleBySM3State", "mu nu")
ScaleByScheduleState = namedtuple("ScaleByScheduleState", "count")
ScaleBySimplifiedAdEMAMixState = namedtuple("ScaleBySimplifiedAdEMAMixState", "t m n")
ScaleByZoomLinesearchState = namedtuple(
    "ScaleByZoomLinesearchState", "learning_rate value grad info"
)
ScheduleFreeState = namedtuple(
    "ScheduleFreeState", "b1 weight_sum step_count max_lr base_optimizer_state z"
)
SnapshotState = namedtuple("SnapshotState", "measurement")
SophiaState = namedtuple("SophiaState", "count mu nu hessian_fn_state")
TraceState = namedtuple("TraceState", "trace")
ZeroNansState = namedtuple("ZeroNansState", "found_nan")

COUNTERPARTS: dict[str, Any] = {}
"""For each link of gradtx's, the class of its state in optax."""


class _StandsIn(type):
    def __instancecheck__(cls, x: Any) -> bool:
        holds = getattr(type(x), "_holds", None)
        return super().__instancecheck__(x) or bool(holds and holds(x, cls))


for _name, _links in {
    "AddNoiseState": "add_noise",
    "ApplyEvery": "apply_every",
    "ApplyIfFiniteState": "apply_if_finite",
    "COCOBState": "scale_by_cocob",
    "ConditionallyMaskState": "conditionally_mask",
    "ConditionallyTransformState": "conditionally_transform",
    "DAdaptAdamWState": "dadapt_step",
    "DifferentiallyPrivateAggregateState": "differentially_private_aggregate",
    "DoGState": "scale_by_dog",
    "DoWGState": "scale_by_dowg",
    "EmaState": "ema",
    "FactoredState": "scale_by_factored_rms",
    "GaLoreState": "scale_by_galore",
    "HutchinsonState": "hutchinson_estimator_diag_hessian",
    "InjectHyperparamsState": "inject_hyperparams",
    "InjectStatefulHyperparamsState": "inject_hyperparams",
    "LookaheadState": "lookahead",
    "MadgradState": "scale_by_madgrad",
    "MechanicState": "mechanize",
    "MomoAdamState": "momo_adam_step",
    "MomoState": "momo_step",
    "MonitorState": "monitor",
    "MultiStepsState": "MultiSteps",
    "MuonState": "scale_by_muon",
    "ProdigyState": "prodigy_step",
    "ReduceLROnPlateauState": "reduce_on_plateau",
    "SAMState": "sam",
    "ScaleByAdaDeltaState": "scale_by_adadelta",
    "ScaleByAdamState": "scale_by_adam scale_by_adamax scale_by_adopt scale_by_radam scale_by_yogi",
    "ScaleByAdanState": "scale_by_adan",
    "ScaleByAdemamixState": "scale_by_ademamix",
    "ScaleByAmsgradState": "scale_by_amsgrad",
    "ScaleByBacktrackingLinesearchState": "scale_by_backtracking_linesearch",
    "ScaleByBeliefState": "scale_by_belief scale_by_acprop",
    "ScaleByLBFGSState": "scale_by_lbfgs",
    "ScaleByLionState": "scale_by_lion",
    "ScaleByNovogradState": "scale_by_novograd",
    "ScaleByRStdDevState": "scale_by_stddev",
    "ScaleByRmsState": "scale_by_rms",
    "ScaleByRpropState": "scale_by_rprop",
    "ScaleByRssState": "scale_by_rss",
    "ScaleBySM3State": "scale_by_sm3",
    "ScaleByScheduleState": "",
    "ScaleBySimplifiedAdEMAMixState": "scale_by_simplified_ademamix",
    "ScaleByZoomLinesearchState": "scale_by_zoom_linesearch",
    "ScheduleFreeState": "schedule_free",
    "SnapshotState": "snapshot",
    "SophiaState": "scale_by_sophia",
    "TraceState": "trace",
    "ZeroNansState": "zero_nans",
}.items():
    _members = {"__slots__": (), "__module__": __name__, "_links": _links.split()}
    globals()[_name] = _StandsIn(_name, (globals()[_name],), _members)
    COUNTERPARTS |= dict.fromkeys(_links.split(), globals()[_name])
