"""The hyperparameters that `optax.inject_hyperparams` keeps in the state, and gradtx in `tx`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.combinators.hyperparameters import hyperparameters
from gradtx.core.module.hyper import is_setting
from gradtx.core.protocol import Transformation
from gradtx.interop.entries import Entry


def check_injected(tx: Transformation, injection: Entry) -> None:
    """Refuses a value that `tx` does not hold, such as a rate that the training loop had cut."""
    scheduled = injection.children.get("hyperparams_states")
    for name, entry in injection["hyperparams"].children.items():
        theirs = entry.take()
        named = [x for key, x in hyperparameters(tx).items() if key.split("/")[-1] == name]
        ours = jax.tree.leaves(named, is_setting)
        # A schedule's value is only that of the last step.
        if (scheduled and name in scheduled.children) or any(map(is_setting, ours)):
            continue
        # The user's own factory may have its own names.
        if not any(_same(x, theirs) for x in ours or _numbers(tx)):
            raise ValueError(
                f"from_optax: {entry.place} is {theirs}, but tx has "
                f"{ours[0] if ours else 'no such value'}. Hyperparameters are not in gradtx's "
                f"state: give tx this value, or import {injection['inner_state'].place} alone."
            )


def _numbers(tx: Transformation) -> list[Any]:
    fields = [getattr(link, field.name) for link in tx.walk() for field in dataclasses.fields(link)]
    return [
        x for x in jax.tree.leaves(fields) if isinstance(x, int | float | np.ndarray | jax.Array)
    ]


def _same(ours: Any, theirs: Any) -> bool:
    dtype = jnp.result_type(theirs)
    # optax rounds them to the params' type.
    rounding = float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0
    ours, theirs = np.asarray(ours, complex), np.asarray(theirs, complex)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, max(rounding, 1e-7), 0)
