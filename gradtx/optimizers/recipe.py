"""Turns a function that lists links into a named optimizer."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec

from gradtx.combinators.chain import Chain
from gradtx.core.module import FieldError
from gradtx.core.transformation import GradientTransformation

P = ParamSpec("P")
Links = Sequence[GradientTransformation | None]


def recipe(**aliases: str) -> Callable[[Callable[P, Links]], Callable[P, GradientTransformation]]:
    """Chains the links that are not `None`, under the function's name.

    `aliases` maps an argument to the `link.field` that holds it, or to several with spaces between,
    where the names differ. Errors and `get_hyperparameter` then use the argument's name.
    """
    names = {target: alias for alias, targets in aliases.items() for target in targets.split()}

    def decorate(list_links: Callable[P, Links]) -> Callable[P, GradientTransformation]:
        @functools.wraps(list_links)
        def optimizer(*args: P.args, **kwargs: P.kwargs) -> GradientTransformation:
            try:
                links = tuple(link for link in list_links(*args, **kwargs) if link is not None)
            except FieldError as error:
                field = names.get(f"{error.owner}.{error.field}", error.field)
                raise FieldError(list_links.__name__, field, error.problem) from None
            return Chain(links, list_links.__name__, aliases=tuple(names.items()))

        return optimizer

    return decorate
