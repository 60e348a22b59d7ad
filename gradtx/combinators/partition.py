"""Different transformations for different leaves."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

from gradtx.combinators.chain import as_transformations, chain
from gradtx.core.labels import Labels, as_labels, as_mask
from gradtx.core.layout import Layout
from gradtx.core.link import Node, Role
from gradtx.core.module import data, static
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation, as_transformation


class _Router(GradientTransformation):
    """Sends each leaf to at most one part. The other leaves pass unchanged."""

    _: KW_ONLY
    mask_compatible_extra_args: bool = static(False)

    takes_rows = True

    def narrow(self, scope: Scope, members: frozenset[int]) -> Scope:
        scope = scope.only(members)
        if not self.mask_compatible_extra_args:
            return scope
        extra = dict(scope.extra)
        for name, value in scope.extra.items():
            if (layout := Layout(value)).treedef == scope.layout.treedef:
                extra[name] = layout.build(scope.select(dict(enumerate(layout.leaves))))
        return scope.replace(extra=extra)

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        routed = zip(self.parts, node.parts, self.scopes(scope), strict=True)
        return Node(None, tuple(tx.advance(s.select(grads), part, s) for tx, part, s in routed))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        for tx, part, inner in zip(self.parts, node.parts, self.scopes(scope), strict=True):
            others = {i: g for i, g in grads.items() if i not in inner.members}
            grads = others | tx.emit(inner.select(grads), part, inner)
        return grads


class Partition(_Router):
    transforms: tuple[GradientTransformation, ...] = data(convert=as_transformations)
    groups: tuple[Hashable, ...] = static()
    param_labels: Labels = static(convert=as_labels)

    def part_names(self) -> Sequence[str | None]:
        return [str(group) for group in self.groups]

    def routes(self, scope: Scope) -> list[Scope]:
        labels = scope.labels(self.param_labels, "param_labels")
        for i, label in labels.items():
            if label not in self.groups:
                raise scope.error(
                    f"{scope.layout.describe(i)} has the label {label!r}, "
                    f"but there are transformations only for {list(self.groups)}."
                )
        groups = (frozenset(i for i in labels if labels[i] == group) for group in self.groups)
        return [self.narrow(scope, members) for members in groups]


def partition(
    transforms: Mapping[Any, Any], param_labels: Any, *, mask_compatible_extra_args: bool = False
) -> GradientTransformation:
    """Gives each leaf to the transformation that its label names.

    Args:
        transforms: A transformation for each label.
        param_labels: A tree of labels or a prefix of one, a function from the params to such a
            tree, or `by_path(...)`.
        mask_compatible_extra_args: Whether extra arguments that are shaped like the params are
            split in the same way.

    >>> labels = gradtx.by_path({"head": "fast"}, default="slow")
    >>> tx = gradtx.partition({"fast": gradtx.sgd(1.0), "slow": gradtx.sgd(0.25)}, labels)
    >>> grads = {"body": 1.0, "head": 1.0}
    >>> jax.tree.map(float, tx.update(grads, tx.init(grads))[0])
    {'body': -0.25, 'head': -1.0}
    """
    return Partition(
        tuple(transforms.values()),
        tuple(transforms),
        param_labels,
        mask_compatible_extra_args=mask_compatible_extra_args,
    )


multi_transform = partition


class masked(_Router):
    """Applies `inner` to the leaves that `mask` selects, and passes the others on unchanged.

    A mask is a tree of bools or a prefix of one, a function from the params to such a tree, or
    path patterns (see `by_path`). Masking a whole optimizer is an error unless another link takes
    care of the other leaves, since their raw gradients would be added to them.
    """

    inner: GradientTransformation = data(convert=as_transformation)
    mask: Any = static(convert=as_mask)

    role: ClassVar[Role] = Role.BYPASS

    def touches(self, scope: Scope) -> frozenset[int]:
        return scope.members - scope.masked(self.mask)

    def routes(self, scope: Scope) -> list[Scope]:
        return [self.narrow(scope, scope.masked(self.mask))]


class freeze(GradientTransformation):
    """Holds the leaves that `mask` selects still, wherever in a chain it stands.

    They do not decay, and have no state. A norm taken before this link still counts them.

    >>> tx = gradtx.chain(gradtx.freeze("body"), gradtx.adamw(0.1, weight_decay=0.5))
    >>> params = {"body": 1.0, "head": 1.0}
    >>> float(tx.update(params, tx.init(params), params)[0]["body"])
    0.0
    """

    mask: Any = static(convert=as_mask)

    role: ClassVar[Role] = Role.FREEZE
    takes_rows = True

    def touches(self, scope: Scope) -> frozenset[int]:
        return scope.masked(self.mask)

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        # The enclosing chain, or the driver, has already taken the frozen leaves out.
        return grads


def selective_transform(optimizer: Any, *, freeze_mask: Any) -> GradientTransformation:
    """`optimizer` on the leaves outside `freeze_mask`: `chain(freeze(freeze_mask), optimizer)`."""
    return chain(freeze(freeze_mask), optimizer)
