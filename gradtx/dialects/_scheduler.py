"""What a call that was written for one of torch's schedulers has to change."""

from collections.abc import Mapping
from typing import Any, Self

from gradtx.core.module.base import FieldError
from gradtx.core.module.hyper import Schedule
from gradtx.core.transformation import GradientTransformation

_RATES = "lr", "base_lr", "max_lr"
_NO_OPTIMIZER = "Give it the learning rate, and pass the schedule to the optimizer as lr."
_MOMENTUM = "Give it to schedule.momentum(), and pass that to the optimizer."
_OWN_SHAPE = "For another shape, pass any function of the count as lr."
_INSTEAD = {
    "optimizer": _NO_OPTIMIZER,
    "last_epoch": "A schedule reads the count in the optimizer's state, and resumes with that.",
    "base_momentum": _MOMENTUM,
    "max_momentum": _MOMENTUM,
    "scale_fn": _OWN_SHAPE,
    "scale_mode": _OWN_SHAPE,
}


class Scheduler(Schedule):
    """A schedule that explains the arguments which only torch's scheduler takes."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        for name in kwargs:
            if name in _INSTEAD:
                raise TypeError(f"{cls.__name__} has no argument {name!r}. {_INSTEAD[name]}")
        # Checked here, since the rate that follows an optimizer may be given twice.
        if args and isinstance(args[0], GradientTransformation):
            raise TypeError(f"{cls.__name__} takes no optimizer. {_NO_OPTIMIZER}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in _RATES:
            if isinstance(rates := getattr(self, field, None), list | tuple | Mapping):
                raise FieldError(
                    self.name,
                    field,
                    f"must be one number, got {rates!r}. Make a schedule for each group, and "
                    f"pass them as a tree, as in lr={{'body': {self.name}(...), 'head': ...}}.",
                )
        super().__post_init__()
