"""Calls users' schedule functions before `jit` is entered.

A compiled step would hold on to whatever such a function read when it was traced. Called here, it
may read a setting that changes, branch in Python, or be a new lambda at every step.
"""

from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from gradtx.core.fields import hyper_fields
from gradtx.core.hyper import FunctionSchedule, Hyper, Schedule, map_settings
from gradtx.core.link import Link, Node
from gradtx.core.module import data


class _Reading(Schedule):
    """A schedule's value at the present step."""

    value: Hyper = data()

    def at(self, step: Array) -> ArrayLike:
        return self.value


def has_functions(tree: Any) -> bool:
    def is_function(node: Any) -> bool:
        return isinstance(node, FunctionSchedule)

    return any(map(is_function, jax.tree.leaves(tree, is_function)))


def call_functions(link: Link, node: Node | None, count: Array) -> Link:
    """`link` with each plain function replaced by its value. Without a node, all counts are 0."""
    if node is not None:
        count = link.own_count(node.own, count)
    readings = {
        name: map_settings(lambda x: _Reading(x(count)) if has_functions(x) else x, value)
        for name, value in hyper_fields(link).items()
    }
    nodes = [None] * len(link.parts) if node is None else node.parts
    parts = [call_functions(*pair, count) for pair in zip(link.parts, nodes, strict=True)]
    return link.with_parts(parts)._with(**readings)
