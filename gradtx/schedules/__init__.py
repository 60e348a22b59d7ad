"""Schedules: functions of the step count whose peaks, lengths and knots are pytree leaves."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec

from gradtx.combinators.inject import WrappedSchedule, inject_hyperparams
from gradtx.docstrings import complete
from gradtx.optax_classes import InjectHyperparamsState, InjectStatefulHyperparamsState
from gradtx.schedules import basic, joined, piecewise
from gradtx.schedules.joined import sgdr_schedule
from gradtx.schedules.piecewise import cosine_onecycle_schedule, linear_onecycle_schedule
from gradtx.typing import StatefulSchedule

if TYPE_CHECKING:
    from gradtx.typing import Schedule
else:
    from gradtx.core.module.hyper import Schedule

_P = ParamSpec("_P")


def _typed(cls: Callable[_P, Any]) -> Callable[_P, Schedule]:
    """The class itself. To a type checker, it makes a schedule that any other can replace."""
    return cls


constant_schedule = _typed(basic.constant_schedule)
cosine_decay_schedule = _typed(basic.cosine_decay_schedule)
exponential_decay = _typed(basic.exponential_decay)
linear_schedule = _typed(basic.linear_schedule)
polynomial_schedule = _typed(basic.polynomial_schedule)
join_schedules = _typed(joined.join_schedules)
warmup_constant_schedule = _typed(joined.warmup_constant_schedule)
warmup_cosine_decay_schedule = _typed(joined.warmup_cosine_decay_schedule)
warmup_exponential_decay_schedule = _typed(joined.warmup_exponential_decay_schedule)
warmup_inverse_sqrt_schedule = _typed(joined.warmup_inverse_sqrt_schedule)
warmup_stable_decay_schedule = _typed(joined.warmup_stable_decay_schedule)
piecewise_constant_schedule = _typed(piecewise.piecewise_constant_schedule)
piecewise_interpolate_schedule = _typed(piecewise.piecewise_interpolate_schedule)
inject_stateful_hyperparams = inject_hyperparams

__all__ = [
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "Schedule",
    "StatefulSchedule",
    "WrappedSchedule",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "exponential_decay",
    "inject_hyperparams",
    "inject_stateful_hyperparams",
    "join_schedules",
    "linear_onecycle_schedule",
    "linear_schedule",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polynomial_schedule",
    "sgdr_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_inverse_sqrt_schedule",
    "warmup_stable_decay_schedule",
]

complete(
    globals(),
    decay_rate="What the value is multiplied by in `transition_steps` steps.",
    div_factor="The first value is `peak_value` over this.",
    end_value="The last value.",
    exponent="A power to raise the cosine's factor to.",
    final_div_factor="The last value is the first one over this.",
    init_value="The value at step 0.",
    pct_start="The share of the steps in which the value rises.",
    peak_value="The highest value.",
    staircase="Whether the value falls once in `transition_steps` steps, and not at each step.",
    transition_begin="The number of steps before the value starts to change.",
    transition_steps="The number of steps that the change takes.",
    warmup_steps="The number of steps in which the value rises linearly to its peak.",
)
