"""Completes docstrings at import, so that the text of a shared argument is written once."""

import functools
import inspect
import re
import textwrap
from collections.abc import Mapping
from typing import Any

_ARGS = re.compile(r"^Args:\n((?:    .*\n?)*)\n?", re.MULTILINE)
_ARGUMENT = re.compile(r"^    (\**\w+):.*(?:\n        .*)*", re.MULTILINE)
_LATER_SECTION = re.compile(r"^(Returns|Raises|Attributes|Examples|References):$|\Z", re.MULTILINE)
_LAST_SECTION = re.compile(r"^(Raises|Attributes|Examples|References):$|\Z", re.MULTILINE)
_RETURNS = {
    "GradientTransformation": "A `GradientTransformation`.",
    "Schedule": "A function from the number of updates made so far to a value.",
}


def complete(namespace: Mapping[str, Any], **shared: str) -> None:
    """Gives each public callable of a module the `shared` text of the arguments that it leaves out.

    One that makes a transformation or a schedule also gets its "Returns".
    """
    for name in namespace["__all__"]:
        item = namespace.get(name)
        is_ours = callable(item) and getattr(item, "__module__", "").startswith("gradtx.")
        if is_ours and (inspect.isfunction(item) or isinstance(item, type)) and item.__doc__:
            text = _with_arguments(
                inspect.cleandoc(item.__doc__) + "\n", _argument_names(item), shared
            )
            if "\nReturns:\n" not in text and (returns := _returns(item)):
                text = _inserted(text, _LAST_SECTION, f"Returns:\n    {returns}")
            item.__doc__ = text


@functools.cache
def _wrapped(line: str) -> str:
    if len(line) <= 92:
        return f"    {line}"
    return textwrap.fill(line, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)


def _argument_names(item: Any) -> list[str]:
    """Quicker than `inspect.signature`, which would take a good part of the import's time."""
    if item.__name__ == "GradientTransformation":
        return list(inspect.signature(item).parameters)
    if hasattr(item, "_declared"):
        fields = sorted(item._declared.values(), key=lambda field: field.kw_only)
        return [field.name for field in fields if field.init]
    code = getattr(inspect.unwrap(item), "__code__", None)
    if code is None:
        return []
    named = code.co_argcount + code.co_kwonlyargcount
    takes_rest = code.co_flags & inspect.CO_VARKEYWORDS and not code.co_flags & inspect.CO_VARARGS
    return [*code.co_varnames[:named], *([f"**{code.co_varnames[named]}"] if takes_rest else [])]


def _with_arguments(text: str, names: list[str], shared: Mapping[str, str]) -> str:
    section = _ARGS.search(text)
    own = {match[1]: match[0] for match in _ARGUMENT.finditer(section[1])} if section else {}
    if not any(name in shared and name not in own for name in names):
        return text
    lines = {k: _wrapped(f"{k}: {shared[k]}") for k in names if k in shared and k not in own} | own
    ordered = [lines[name] for name in dict.fromkeys([*names, *own]) if name in lines]
    return _inserted(_ARGS.sub("", text), _LATER_SECTION, "\n".join(["Args:", *ordered]))


def _inserted(text: str, before: re.Pattern[str], section: str) -> str:
    at = next(before.finditer(text)).start()
    return f"{text[:at].rstrip()}\n\n{section}\n\n{text[at:]}".rstrip() + "\n"


def _returns(item: Any) -> str | None:
    made = item if isinstance(item, type) else item.__annotations__.get("return")
    # The base classes themselves are described by their own docstrings.
    bases = getattr(made, "__mro__", ())[isinstance(item, type) :]
    is_base = item.__name__ == "Rule"
    return (
        None
        if is_base
        else next((_RETURNS[b.__name__] for b in bases if b.__name__ in _RETURNS), None)
    )
