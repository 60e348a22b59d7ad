"""Reading a `state_dict` without torch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(eq=False)
class TorchParam:
    """What a `state_dict` holds for one parameter."""

    index: int
    name: str | None
    group: Mapping[str, Any]
    state: dict[str, np.ndarray]
    """The arrays that no link has taken yet."""
    step: int | None
    """The number of its updates, if the optimizer counts them."""
    is_started: bool
    """Whether it came with any state. Most optimizers make none before the first gradient."""

    def __str__(self) -> str:
        return f"torch's parameter {self.index}" + (f" ({self.name})" if self.name else "")

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Its shape, if its state shows it."""
        return max((x.shape for x in self.state.values()), key=len, default=None)


def as_numpy(x: Any) -> np.ndarray:
    """A tensor, an array or a number as a NumPy array, of at least 32 bits if it holds floats."""
    if hasattr(x, "detach"):
        x = x.detach().to_dense() if x.is_sparse else x
        # NumPy has no bfloat16.
        x = (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy(force=True)
    x = np.asarray(x)
    return x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) and x.itemsize < 4 else x


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() >= {"state", "param_groups"}


def _check_state_dict(value: Any) -> None:
    if _is_state_dict(value):
        return
    items = value if isinstance(value, Mapping) else {}
    inside = [f"state_dict[{key!r}]" for key, item in items.items() if _is_state_dict(item)]
    raise ValueError(
        "from_torch: state_dict must be an optimizer's state_dict(), with the keys 'state' and "
        f"'param_groups', got {list(items)[:5] or type(value)}."
        + (f" Pass {' or '.join(inside)} alone." if inside else "")
    )


def read_params(state_dict: Any) -> list[TorchParam]:
    """The optimizer's params, group by group."""
    _check_state_dict(state_dict)
    # JSON makes strings of the indices, and torch's distributed checkpoints use names instead.
    states = {str(key): state for key, state in state_dict["state"].items()}
    params: list[TorchParam] = []
    for group in state_dict["param_groups"]:
        keys = list(map(str, group["params"]))
        names = group.get("param_names") or [None if key.isdigit() else key for key in keys]
        for key, name in zip(keys, names, strict=True):
            state = {k: as_numpy(x) for k, x in states.pop(key, {}).items() if x is not None}
            step = int(state.pop("step")) if "step" in state else None
            params.append(TorchParam(len(params), name, group, state, step, bool(state)))
    if states:
        raise ValueError(f"from_torch: no parameter group lists the state's keys {list(states)}.")
    return params
