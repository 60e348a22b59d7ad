"""Making an optimizer's weight decay cautious."""

from gradtx.combinators.inject import InjectHyperparams
from gradtx.core.plan import Plan, make_plan
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.rules.decay import add_decayed_weights
from gradtx.typing import TransformationLike


def cautious_weight_decay(tx: TransformationLike) -> GradientTransformation:
    """Makes an optimizer decay only the elements that its step is moving towards 0 anyway.

        update = −learning_rate·(d + weight_decay·p·[d·p ≥ 0]),   where d is the direction

    The state is that of `tx`, so a run can switch. For an optimizer that has no decay of this
    form, add `add_decayed_weights(..., cautious=True)` to its chain.

    Args:
        tx: An optimizer with decoupled weight decay, such as `adamw`, `lion`, `muon` or `soap`.

    Examples:
        >>> tx = gradtx.cautious_weight_decay(gradtx.lion(1.0, weight_decay=0.5))
        >>> params = jnp.array([1.0, 1.0])
        >>> print(tx.update(jnp.array([3.0, -3.0]), tx.init(params), params)[0])
        [-1.5  1. ]

    References:
        Chen et al., 2025, https://arxiv.org/abs/2510.12402
    """
    root = make_plan(as_transformation(tx), name="cautious_weight_decay")
    decaying = [plan for plan in root.walk() if plan.tx.decays]
    if not decaying:
        raise root.error(f"{root.tx.name} has no weight decay that gradtx can see.")
    for plan in decaying:
        if any(isinstance(outer.tx, InjectHyperparams) for outer in plan.ancestors()):
            raise root.error(
                "inject_hyperparams builds its optimizer anew. Call this in its factory."
            )
        if not isinstance(plan.tx, add_decayed_weights) or _precedes_a_direction(plan):
            raise root.error(
                f"the decay of {root.tx.name} is not added to a finished direction. Build it "
                "without decay, and after it chain add_decayed_weights(-learning_rate * decay, "
                "cautious=True)."
            )
    return root.rebuild(lambda plan: {"cautious": True} if plan in decaying else {})


def _precedes_a_direction(plan: Plan) -> bool:
    """Whether it is an L2 penalty, which a later link averages or normalizes."""
    for inner in plan.ancestors():
        if (outer := inner.parent) and outer.tx.sequential:
            later = outer.children[outer.children.index(inner) + 1 :]
            if any(link.returns == "direction" for each in later for link in each.tx.walk()):
                return True
    return False
