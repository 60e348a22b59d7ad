"""The links whose entries differ from optax's, and how each is converted."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx.core.module.hyper import value_at
from gradtx.interop.optax_pair import AS_IT_IS, Pair, Values
from gradtx.numerics import abs_sq, safe_divide, widen


def _wide(x: Any) -> Any:
    return widen(jnp.asarray(x))


def _variance(pair: Pair) -> dict[str, Any]:
    """optax keeps the mean square, and gradtx what is left of it without the squared mean."""
    site = pair.site
    site.put_leaves("mu", pair.leaves("mu"))
    site.put_leaves("variance", pair.leaves("variance", pair.entry["nu"]))
    mu, nu = site.slot("mu"), site.slot("variance")
    weights = dict.fromkeys(mu, 1.0)
    if site.link.bias_correction:
        count = pair.entry["count"].number()
        last_step = site.ctx.replace(count=jnp.asarray(max(count - 1, 0)))
        decays = last_step.per_leaf(site.link.decay, "decay", mu)
        weights = {i: 1 - decay**count for i, decay in decays.items()}
    variance = {i: jnp.maximum(nu[i] - safe_divide(abs_sq(mu[i]), weights[i]), 0) for i in mu}
    return {"mu": AS_IT_IS, "variance": variance}


def _window(pair: Pair) -> dict[str, Any]:
    link, entry = pair.site.link, pair.entry
    seen, made = entry["mini_step"].number(), entry["gradient_step"].number()
    length = max(int(np.ceil(value_at(link.every_k_schedule, jnp.asarray(made)))), 1)
    if seen >= length:
        raise pair.site.ctx.plan.error(
            f"{entry['mini_step'].place} is {seen}, but a window of MultiSteps has {length} steps."
        )
    # optax keeps the mean so far, and gradtx that mean's share of the whole window's.
    share = seen / length if link.use_grad_mean else 1
    return {
        "length": length,
        "acc_grads": {i: _wide(x) * share for i, x in pair.leaves("acc_grads").items()},
        "spent": np.full(pair.site.state["spent"].shape, seen == 0),
        "skip_state": pair.put_tree("skip_state"),
    }


def _history(pair: Pair) -> dict[str, Any]:
    """L-BFGS keeps the inner products that optax computes anew at each step."""
    site, entry = pair.site, pair.entry
    site.put_leaves("s", pair.leaves("s", entry["diff_params_memory"]))
    site.put_leaves("y", pair.leaves("y", entry["diff_updates_memory"]))
    site.put_leaves("updates", pair.leaves("updates"))
    entry["weights_memory"].discard()
    size, count = site.link.memory_size, entry["count"].number()
    s, y = site.slot("s"), site.slot("y")
    g = {i: x[None] for i, x in site.slot("updates").items()}

    def products(rows: Values, columns: Values) -> np.ndarray:
        total = np.zeros((size, 1 if columns is g else size))
        for i, x in rows.items():
            axes = (tuple(range(1, x.ndim)),) * 2
            total += np.real(jnp.tensordot(x, columns[i].conj(), axes, precision="highest"))
        return total

    by_age = np.ix_(*[(np.arange(size) + count - 1) % size] * 2)
    return dict.fromkeys(("s", "y", "updates", "gamma", "weights"), AS_IT_IS) | {
        "seen": dict.fromkeys(s, count > 0),
        "sy": np.triu(products(s, y)[by_age]),
        "yy": products(y, y)[by_age],
        "products": np.hstack([products(s, g), products(y, g)]).T,
    }


def _search(pair: Pair) -> dict[str, Any]:
    converted = {name: x.take() for name, x in pair.entry["info"].children.items()}
    return converted | ({"grad": pair.leaves("grad")} if "grad" in pair.site.state else {})


def _bounds(pair: Pair) -> dict[str, Any]:
    found = pair.leaf_entries("mu", pair.entry["mu"])
    return {"mu": {i: jnp.hstack([x.take() for x in found[i].in_order()]) for i in found}}


def _distance(pair: Pair) -> dict[str, Any]:
    sums = pair.leaves("grad_sum_of_squares")
    return {"grad_sum_of_squares": {i: x.squeeze() for i, x in sums.items()}}


def _plateau(pair: Pair) -> dict[str, Any]:
    seen = pair.entry["count"].take_number()
    return {"seen": seen, "total": _wide(pair.entry["avg_value"].take()) * seen}


def _climb(pair: Pair) -> dict[str, Any]:
    if pair.site.state is None:
        return {}
    climbing = pair.entry["steps_since_sync"].number() > 0
    return {"cache": pair.leaves("cache"), "away": dict.fromkeys(pair.site.slot("away"), climbing)}


def _muon(pair: Pair) -> dict[str, Any]:
    theirs, ours = pair.entry["ns_coeffs"].take(), pair.site.link.ns_coeffs
    if np.shape(theirs) != np.shape(ours) or not np.allclose(_wide(theirs), ours, rtol=1e-2):
        raise pair.site.ctx.plan.error(
            f"the optax state has ns_coeffs={theirs}, but tx has {ours}."
        )
    return {}


def _first_step_flag(pair: Pair, field: str) -> dict[str, Any]:
    if (first := pair.entry[field]).take_number():
        pair.clock.readings[first.place] = 0
    pair.clock.at_least = 1
    return {}


def _begun(pair: Pair) -> dict[str, Any]:
    # Rprop resets its sizes at the count 0, and treats all later counts alike.
    pair.clock.at_least = 1
    return {}


def _cycle(pair: Pair) -> dict[str, Any]:
    pair.phase("count", pair.site.link.k)
    return {}


def _averaging(pair: Pair) -> dict[str, Any]:
    counter = pair.entry["step_count"]
    pair.clock.readings[f"{counter.place} - 1"] = counter.take_number() - 1
    return {}


def _snapshot(pair: Pair) -> dict[str, Any]:
    return {"measurement": pair.put_tree("measurement"), "measure_states": AS_IT_IS}


def _momentum(pair: Pair) -> dict[str, Any]:
    if pair.site.link.dampening is not None:
        pair.clock.needed_by = "trace's dampening"
    return {}


CONVERSIONS: dict[str, Callable[[Pair], dict[str, Any]]] = {
    "MultiSteps": _window,
    "apply_every": _cycle,
    "dadapt_step": lambda pair: {"last_rate": AS_IT_IS},
    "hutchinson_estimator_diag_hessian": lambda pair: {"rng_key": pair.entry["key"].take()},
    "mechanize": lambda pair: {"last_scale": AS_IT_IS},
    "momo_adam_step": lambda pair: {"tau": AS_IT_IS},
    "momo_step": lambda pair: {"tau": AS_IT_IS},
    "prodigy_step": lambda pair: {"last_rate": AS_IT_IS},
    "reduce_on_plateau": _plateau,
    "sam": _climb,
    "scale_by_backtracking_linesearch": _search,
    "scale_by_distance_over_gradients": _distance,
    "scale_by_dog": lambda pair: _first_step_flag(pair, "is_init_step"),
    "scale_by_lbfgs": _history,
    "scale_by_muon": _muon,
    "scale_by_optimistic_gradient": lambda pair: _first_step_flag(pair, "is_initial_step"),
    "scale_by_rprop": _begun,
    "scale_by_sm3": _bounds,
    "scale_by_stddev": _variance,
    "scale_by_zoom_linesearch": _search,
    "schedule_free": _averaging,
    "snapshot": _snapshot,
    "trace": _momentum,
}
"""For each link that needs it, the values of its entry that are not optax's as they stand."""
