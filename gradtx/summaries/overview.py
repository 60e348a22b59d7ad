"""`summary`, which traces an optimizer on a tree and lists what it finds."""

from typing import Any

import jax

from gradtx.core.driver import first_context
from gradtx.core.effects import Answer, Effect, effect_on
from gradtx.core.paired import trained_half
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.core.trees.leaves import hide_constants, show_constants
from gradtx.pytrees import PyTree
from gradtx.summaries.storage import bytes_by_leaf, size_in_bytes
from gradtx.summaries.table import Row, Summary
from gradtx.summaries.treatment import axes_of, is_decay_on, labels_of, learning_rates, rules_of

_AS_BOOL = {Answer.NO: False, Answer.UNKNOWN: None, Answer.YES: True}


def summary(tx: Any, params: PyTree, step: int | None = None) -> Summary:
    """Shows what an optimizer does to each leaf, without allocating anything.

    It lists the rules that reach the leaf, its learning rate with all factors on it, whether it
    decays or is frozen, the size of its state, and the axes that a matrix optimizer reads it along.

    Args:
        tx: The optimizer.
        params: The params, or their `jax.ShapeDtypeStruct`s.
        step: The step at which to read schedules. The default is each one's peak, which a plain
            function does not show.

    Returns:
        A `Summary`. For a tree of many leaves, print its `grouped()`.

    Examples:
        >>> tx = gradtx.adamw(1e-3, mask="kernel")
        >>> table = gradtx.summary(tx, {"bias": jnp.zeros(4), "kernel": jnp.zeros((3, 4))})
        >>> table["bias"].decays, table["kernel"].decays, table["kernel"].state_bytes
        (False, True, 96)
    """
    try:
        tx = as_transformation(tx)
    except ValueError as error:
        raise ValueError(f"summary: tx {error}") from None
    rows: list[Row] = []
    traceable = jax.tree.map(
        lambda x: x if isinstance(x, jax.ShapeDtypeStruct) else hide_constants(x), params
    )
    jax.eval_shape(lambda traced: rows.extend(_rows(tx, show_constants(traced), step)), traceable)
    return Summary(tuple(rows))


def _rows(tx: GradientTransformation, params: PyTree, step: int | None) -> list[Row]:
    state = tx.init(params)
    plan = first_context(tx, trained_half(tx, params)).plan
    layout, rows = plan.layout, []
    sizes, trained = bytes_by_leaf(state, layout), layout.floats
    with jax.ensure_compile_time_eval():
        rates = learning_rates(plan, step)
    for i, leaf in enumerate(layout.leaves):
        if isinstance(leaf, jax.Array):
            effect = effect_on(plan, i, is_decay_on) if i in trained else Effect(moves=Answer.NO)
            frozen = None if effect.moves is Answer.UNKNOWN else effect.moves is Answer.NO
            path, route = "/".join(layout.paths[i]), (rules_of(plan, i), labels_of(plan, i))
            row = Row(path or "params", (path,), leaf.size, sizes[i], *route)
            decays, axes = _AS_BOOL[effect.decays], axes_of(plan, i)
            rows.append(
                row._replace(decays=decays, frozen=frozen, axes=axes, learning_rate=rates.get(i))
            )
    rest = size_in_bytes(state) - sum(row.state_bytes for row in rows)
    return [*rows, Row("(no leaf)", (), 0, rest)]
