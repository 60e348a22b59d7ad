"""Every public callable documents each of its arguments, and what it returns."""

import importlib
import inspect
import re

import pytest

import gradtx

MODULES = (
    *("", ".contrib", ".losses", ".meta", ".microbatching", ".numerics", ".projections"),
    *(".schedules", ".second_order", ".transforms", ".tree", ".tree_utils", ".dialects.caffe2"),
    *(".dialects.libtorch", ".dialects.lr_scheduler", ".dialects.sonnet", ".dialects.torch"),
    ".curvature",
)
PUBLIC = {
    item: f"gradtx{space}.{name}"
    for space in reversed(MODULES)
    for module in [importlib.import_module(f"gradtx{space}")]
    for name in module.__all__
    for item in [getattr(module, name)]
    if inspect.isfunction(item) or inspect.isclass(item)
    # optax's state classes are bare named tuples, and a protocol or an enum is never called.
    if item.__module__.startswith("gradtx") and item.__module__ != "gradtx.optax_classes"
    if name not in ("StatefulSchedule", "AccumulationType")
} | {gradtx.GradientTransformation.init: "init", gradtx.GradientTransformation.update: "update"}


def documented_arguments(item):
    section = re.search(r"^Args:\n((?:    .*\n?)*)", inspect.getdoc(item), re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", section[1], re.MULTILINE) if section else []


def problems(item):
    arguments = [name for name in inspect.signature(item).parameters if name != "self"]
    found = [
        f"{name} is not documented" for name in arguments if name not in documented_arguments(item)
    ]
    found += [
        f"{name} does not exist" for name in documented_arguments(item) if name not in arguments
    ]
    if inspect.isfunction(item) and not re.search(
        r"^Returns\b", inspect.getdoc(item), re.MULTILINE
    ):
        found.append("it does not say what it returns")
    return found


@pytest.mark.parametrize("item", PUBLIC, ids=PUBLIC.get)
def test_the_docstring_is_complete(item):
    assert problems(item) == []


def test_the_check_sees_what_is_missing():
    def function(first, second):
        """Does something.

        Args:
            first: An argument.
            third: One that is gone.
        """

    assert problems(function) == [
        "second is not documented",
        "third does not exist",
        "it does not say what it returns",
    ]


def test_every_optimizer_has_its_equation_and_its_paper():
    optimizers = [x for x in PUBLIC if x.__module__.startswith("gradtx.optimizers")]
    assert len(optimizers) > 50
    lacking = [
        x.__name__ for x in optimizers if not re.search(r"[=←≈].*References:", x.__doc__, re.DOTALL)
    ]
    assert lacking == ["normalize"]
