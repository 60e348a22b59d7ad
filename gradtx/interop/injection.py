"""The hyperparameters that `optax.inject_hyperparams` keeps in the state."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.combinators.hyperparameters import hyperparameters
from gradtx.core.module.hyper import is_setting
from gradtx.core.protocol import Transformation
from gradtx.interop.entries import Entry
from gradtx.interop.optax_pair import Pair


def carry_over(pair: Pair) -> None:
    """Fills in the entry of gradtx's `inject_hyperparams` from optax's."""
    site, theirs = pair.site, pair.entry["hyperparams"]
    ours, states = site.state["hyperparams"], site.state["hyperparams_states"]
    for name in ours.keys() & theirs.children.keys():
        ours[name] = site.fitted(theirs[name].take(), ours[name], name)
    check_injected(site.link.inner, pair.entry, theirs.children.keys() - ours.keys())
    scheduled = pair.entry.children.get("hyperparams_states")
    for name, entry in scheduled.children.items() if scheduled else ():
        if name in states:
            states[name] = pair.tree_like(states[name], entry)
        elif name not in ours or not callable(site.link.hyperparams[name]):
            raise site.ctx.plan.error(f"{name} has a schedule in optax, but not in tx.")


def check_injected(tx: Transformation, injection: Entry, names: Iterable[str]) -> None:
    """Refuses a value that `tx` does not hold, such as a rate that the training loop had cut."""
    scheduled = injection.children.get("hyperparams_states")
    for name in names:
        theirs = (entry := injection["hyperparams"][name]).take()
        named = [x for key, x in hyperparameters(tx).items() if key.split("/")[-1] == name]
        ours = jax.tree.leaves(named, is_setting)
        # A schedule's value is only that of the last step.
        if (scheduled and name in scheduled.children) or any(map(is_setting, ours)):
            continue
        # The user's own factory may have its own names.
        if not any(_same(x, theirs) for x in ours or _numbers(tx)):
            raise ValueError(
                f"from_optax: {entry.place} is {theirs}, but tx has "
                f"{ours[0] if ours else 'no such value'}. Give tx this value, or build it with "
                "gradtx.inject_hyperparams, which takes the value from the state."
            )


def _numbers(tx: Transformation) -> list[Any]:
    fields = [getattr(link, name) for link in tx.walk() for name in link._declared]
    return [
        x for x in jax.tree.leaves(fields) if isinstance(x, int | float | np.ndarray | jax.Array)
    ]


def _same(ours: Any, theirs: Any) -> bool:
    dtype = jnp.result_type(theirs)
    # optax rounds them to the params' type.
    rounding = float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0
    ours, theirs = np.asarray(ours, complex), np.asarray(theirs, complex)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, max(rounding, 1e-7), 0)
