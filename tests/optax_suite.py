"""Runs the tests that ship with optax, with its public names resolved to gradtx's.

    python -m tests.optax_suite -n 2 [pytest's options]

It is also the pytest plugin that swaps the names. A function that gradtx lacks raises an error when
it is called. A test of one of optax's private helpers still runs that helper.
"""

import collections
import os
import sys
from pathlib import Path

import jax
import optax
import pytest

import gradtx

NAMESPACES = (
    *("", "assignment", "contrib", "experimental.aggregating", "losses", "microbatching"),
    *("perturbations", "projections", "schedules", "second_order", "transforms", "tree"),
    "tree_utils",
)
outcomes = {}


def absent(name, theirs):
    def refuse(*args, **kwargs):
        raise NotImplementedError(f"gradtx has no {name}.")

    # Some classes are made while the tests are collected.
    return theirs if isinstance(theirs, type) else refuse


def replacements():
    """gradtx's object for each of optax's public functions and classes, by the latter's id."""
    found = {}
    for space in NAMESPACES:
        theirs, ours = optax, gradtx
        for part in filter(None, space.split(".")):
            theirs, ours = getattr(theirs, part), getattr(ours, part, None)
        for name, item in vars(theirs).items():
            is_theirs = callable(item) and getattr(item, "__module__", "").startswith("optax")
            # Tests subclass these protocols, which are only annotations.
            if is_theirs and name[0] != "_" and not getattr(item, "_is_protocol", False):
                found.setdefault(id(item), getattr(ours, name, None) or absent(name, item))
    return found


def pytest_configure():
    jax.config.update("jax_disable_most_optimizations", True)
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "optax"]
    ours = replacements()
    for module in modules:
        vars(module).update({k: ours[id(x)] for k, x in vars(module).items() if id(x) in ours})


@pytest.fixture(autouse=True, scope="class")
def _release_compiled_programs():
    yield
    jax.clear_caches()


def pytest_runtest_logreport(report):
    """A test fails if any of its subtests does."""
    if (report.when == "call" or not report.passed) and outcomes.get(report.nodeid) != "failed":
        outcomes[report.nodeid] = report.outcome


def pytest_terminal_summary(terminalreporter):
    counts = collections.Counter(outcomes.values())
    share = counts["passed"] / max(counts["passed"] + counts["failed"], 1)
    terminalreporter.write_line(f"{dict(counts)}: {share:.1%} of the tests that ran pass.")


if __name__ == "__main__":
    folder = Path(optax.__file__).parent
    options = ["-p", "tests.optax_suite", "-c", os.devnull, "--rootdir", str(folder), "-q"]
    sys.exit(pytest.main([*options, "-p", "no:cacheprovider", str(folder), *sys.argv[1:]]))
