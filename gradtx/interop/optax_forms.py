"""What optax's state looks like for each of gradtx's links."""

from typing import Any, NamedTuple

from gradtx.interop.entries import Entry


class Form(NamedTuple):
    """One of optax's state classes."""

    kind: str | None
    fields: frozenset[str]
    counters: tuple[str, ...]
    """The fields that hold the number of updates made."""

    def fits(self, entry: Entry) -> bool:
        same_kind = None in (self.kind, entry.kind) or self.kind == entry.kind
        return same_kind and entry.children.keys() == self.fields


def _form(kind: str | None, fields: str, counters: str = "") -> Form:
    return Form(kind, frozenset(f"{fields} {counters}".split()), tuple(counters.split()))


_ADAM = _form("ScaleByAdamState", "mu nu", "count")
_ESTIMATES = "exp_avg exp_avg_sq grad_sum estim_lr numerator_weighted"
_SEARCH = "learning_rate value grad info"

_FORMS = {
    "MultiSteps": _form(
        "MultiStepsState", "mini_step gradient_step inner_opt_state acc_grads skip_state"
    ),
    "add_noise": _form("AddNoiseState", "rng_key", "count"),
    "apply_every": _form("ApplyEvery", "count grad_acc"),
    "apply_if_finite": _form(
        "ApplyIfFiniteState", "notfinite_count last_finite total_notfinite inner_state"
    ),
    "conditionally_mask": _form("ConditionallyMaskState", "inner_state", "step"),
    "conditionally_transform": _form("ConditionallyTransformState", "inner_state", "step"),
    "dadapt_step": _form("DAdaptAdamWState", _ESTIMATES, "count"),
    "differentially_private_aggregate": _form("DifferentiallyPrivateAggregateState", "rng_key"),
    "ema": _form("EmaState", "ema", "count"),
    "hutchinson_estimator_diag_hessian": _form("HutchinsonState", "key"),
    "lookahead": _form("LookaheadState", "fast_state steps_since_sync"),
    "mechanize": _form("MechanicState", "base_optimizer_state r m v s x0", "count"),
    "monitor": _form("MonitorState", "measurements measure_states"),
    "prodigy_step": _form("ProdigyState", f"{_ESTIMATES} params0", "count"),
    "reduce_on_plateau": _form(
        "ReduceLROnPlateauState", "scale best_value plateau_count cooldown_count count avg_value"
    ),
    "sam": _form("SAMState", "steps_since_sync opt_state adv_state cache"),
    "scale_by_adadelta": _form("ScaleByAdaDeltaState", "e_g e_x"),
    "scale_by_adam": _ADAM,
    "scale_by_adamax": _ADAM,
    "scale_by_adan": _form("ScaleByAdanState", "m v n g", "t"),
    "scale_by_ademamix": _form("ScaleByAdemamixState", "m1 m2 nu", "count count_m2"),
    "scale_by_adopt": _ADAM,
    "scale_by_amsgrad": _form("ScaleByAmsgradState", "mu nu nu_max", "count"),
    "scale_by_backtracking_linesearch": _form("ScaleByBacktrackingLinesearchState", _SEARCH),
    "scale_by_belief": _form("ScaleByBeliefState", "mu nu", "count"),
    "scale_by_distance_over_gradients": _form(
        "ScaleByDistanceOverGradientsState", "max_dist grad_sum_of_squares init_params"
    ),
    "scale_by_factored_rms": _form("FactoredState", "v_row v_col v", "count"),
    "scale_by_galore": _form("GaLoreState", "base_optimizer_state projector", "count"),
    "scale_by_lbfgs": _form(
        "ScaleByLBFGSState",
        "params updates diff_params_memory diff_updates_memory weights_memory",
        "count",
    ),
    "scale_by_lion": _form("ScaleByLionState", "mu", "count"),
    "scale_by_madgrad": _form("MadgradState", "grad_sum_sq s x0", "count"),
    "scale_by_muon": _form("MuonState", "mu ns_coeffs", "count"),
    "scale_by_novograd": _form("ScaleByNovogradState", "mu nu", "count"),
    "scale_by_optimistic_gradient": _form(
        "ScaleByOptimisticGradientState", "is_initial_step previous_gradient"
    ),
    "scale_by_radam": _ADAM,
    "scale_by_rms": _form("ScaleByRmsState", "nu"),
    "scale_by_rprop": _form("ScaleByRpropState", "step_sizes prev_updates"),
    "scale_by_rss": _form("ScaleByRssState", "sum_of_squares"),
    "scale_by_sm3": _form("ScaleBySM3State", "mu nu"),
    "scale_by_sophia": _form("SophiaState", "mu nu hessian_fn_state", "count"),
    "scale_by_stddev": _form("ScaleByRStdDevState", "mu nu"),
    "scale_by_yogi": _ADAM,
    "scale_by_zoom_linesearch": _form("ScaleByZoomLinesearchState", _SEARCH),
    "schedule_free": _form(
        "ScheduleFreeState", "b1 weight_sum step_count max_lr base_optimizer_state z"
    ),
    "snapshot": _form("SnapshotState", "measurement"),
    "trace": _form("TraceState", "trace"),
    "zero_nans": _form("ZeroNansState", "found_nan"),
}
_BIAS_CORRECTED = {
    "scale_by_rms": _form("ScaleByRmsWithCountState", "nu", "count"),
    "scale_by_stddev": _form("ScaleByRStdDevWithCountState", "mu nu", "count"),
}

COUNTER = _form(None, "", "count")
"""The state of a schedule, wherever it is used."""
_INJECTED = (
    _form(None, "hyperparams hyperparams_states inner_state", "count"),
    _form(None, "hyperparams inner_state", "count"),
)


def form_of(link: Any) -> Form | None:
    """The state of optax's link of the same name, if there is one."""
    if link.name in _BIAS_CORRECTED and link.bias_correction:
        return _BIAS_CORRECTED[link.name]
    return _FORMS.get(link.name)


def form_with_fields(names: list[str]) -> Form:
    """The state that a rule of the user's would have had in optax, with a count of its steps."""
    return _form(None, " ".join(names), "count")


def recognized(entry: Entry) -> Form | None:
    """The form that an entry has, among those that are listed here."""
    forms = (*_FORMS.values(), *_BIAS_CORRECTED.values(), COUNTER)
    return next((form for form in forms if form.fits(entry)), None)


def is_injection(entry: Entry) -> bool:
    """Whether an entry is the state of `inject_hyperparams`, today's or an older one."""
    return any(form.fits(entry) for form in _INJECTED)
