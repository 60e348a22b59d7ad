"""What optax's state looks like for each of gradtx's links."""

from typing import Any, NamedTuple

from gradtx.interop.entries import Entry
from gradtx.optax_classes import COUNTERPARTS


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


def _of_class(cls: Any, counters: str | None) -> Form:
    counters = "count" * ("count" in cls._fields) if counters is None else counters
    return _form(cls.__name__, " ".join(cls._fields), counters)


# Where the number of updates is not in a field named `count`.
_COUNTERS = {
    "apply_every": "",
    "conditionally_mask": "step",
    "conditionally_transform": "step",
    "reduce_on_plateau": "",
    "scale_by_adan": "t",
    "scale_by_ademamix": "count count_m2",
    "scale_by_simplified_ademamix": "t",
}
_FORMS = {
    name: _of_class(cls, _COUNTERS.get(name))
    for name, cls in COUNTERPARTS.items()
    if name != "inject_hyperparams"
} | {
    "scale_by_distance_over_gradients": _form(
        "ScaleByDistanceOverGradientsState", "max_dist grad_sum_of_squares init_params"
    ),
    "scale_by_optimistic_gradient": _form(
        "ScaleByOptimisticGradientState", "is_initial_step previous_gradient"
    ),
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
