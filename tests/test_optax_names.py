"""Each of optax's public names is here with its signature and numbers, or in the migration page."""

import fnmatch
import inspect
import operator
import re

import jax
import numpy as np
import optax
import optax.contrib
import pytest

import gradtx
from tests.support import ROOT, assert_close, draw

NAMESPACES = {
    "": (optax, gradtx),
    "contrib.": (optax.contrib, gradtx),
    "schedules.": (optax.schedules, gradtx.schedules),
    "transforms.": (optax.transforms, gradtx),
    "projections.": (optax.projections, gradtx.projections),
    "tree.": (optax.tree, gradtx.tree),
}
PAIRS = {
    prefix + name: (getattr(theirs, name), getattr(ours, name) if name in ours.__all__ else None)
    for prefix, (theirs, ours) in NAMESPACES.items()
    for name in dir(theirs)
    if not name.startswith("_")
}


def test_a_name_that_is_absent_has_a_row_in_the_migration_page():
    page = (ROOT / "docs" / "from-optax.md").read_text("utf-8")
    table = page[page.index("## Names that gradtx does not have") :]
    rows = re.findall(r"^\| (`.*?) \| (.+) \|$", table, re.MULTILINE)
    listed = [name for names, _ in rows for name in re.findall(r"`(.+?)`", names)]
    absent = {name.split(".")[-1] for name, (_, ours) in PAIRS.items() if ours is None}
    assert sorted(n for n in absent if not any(fnmatch.fnmatchcase(n, p) for p in listed)) == []
    assert [pattern for pattern in listed if not fnmatch.filter(absent, pattern)] == []


def advice(module, name):
    with pytest.raises(AttributeError, match=f"'{module.__name__}' has no attribute") as caught:
        getattr(module, name)
    return str(caught.value).partition(f"{name!r}")[2]


def test_a_name_that_is_absent_says_what_stands_in_for_it():
    absent = {name.split(".")[-1] for name, (_, ours) in PAIRS.items() if ours is None}
    given = {name: advice(gradtx, name) for name in absent}
    assert [name for name, text in given.items() if not text] == []
    for path in re.findall(r"gradtx\.(\w+(?:\.\w+)*)", " ".join(given.values())):
        assert operator.attrgetter(path)(gradtx)
    assert "set_hyperparameter" in advice(gradtx.schedules, "inject_hyperparams")
    assert "gradtx.tree.bias_correction" in given["bias_correction"]
    assert "jnp.broadcast_to" in advice(gradtx.tree, "batch_shape")
    assert advice(gradtx, "adamm") == ""


# optax stores these in float32 whatever the leaf, and so loses float64 and complex ones.
WIDER = {"MultiSteps": "accumulator_dtype", "adafactor": "dtype_momentum"}
WIDER["scale_by_distance_over_gradients"] = "param_dtype"
SHARED = [
    name
    for name, (theirs, ours) in PAIRS.items()
    if callable(ours) and not name.startswith(("tree.", "transforms."))
    if name.split(".")[-1][0].islower() or name == "MultiSteps"
]


@pytest.mark.parametrize("name", SHARED)
def test_signatures(name):
    def arguments(function):
        def shown(p):
            is_object = callable(p.default) or hasattr(p.default, "update")
            return None if p.name == WIDER.get(name) else "object" if is_object else p.default

        return [(p.name, p.kind, shown(p)) for p in inspect.signature(function).parameters.values()]

    theirs, ours = map(arguments, PAIRS[name])
    assert [argument for argument in ours if argument in theirs] == theirs
    added = [argument for argument in ours if argument not in theirs]
    assert all(kind is inspect.Parameter.KEYWORD_ONLY for _, kind, _ in added)


X, Y = draw(0, float), draw(1, float)
CALLS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "vdot", "cast_like", "allclose"), (X, Y)),
    **dict.fromkeys(("conj", "real", "zeros_like", "ones_like", "size", "sum", "max", "min"), (X,)),
    "scale": (2.0, X),
    "add_scale": (X, 2.0, Y),
    "clip": (X, -0.5, 0.2),
    "where": (False, X, Y),
    "cast": (X, np.float16),
    "full_like": (X, 3.0),
    "split_key_like": (jax.random.PRNGKey(0), X),
    "random_like": (jax.random.key(0), X),
    "norm": (X, 1, True),
    "update_moment": (X, Y, 0.7, 3),
    "update_moment_per_elem_norm": (draw(0, complex), Y, 0.7, 2),
    "update_infinity_moment": (X, Y, 0.7, 0.1),
    "bias_correction": (X, 0.7, 3),
    "incremental_update": (X, Y, 0.3),
    "periodic_update": (X, Y, 7, 2),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "name", sorted(set(gradtx.tree.__all__) - {"all_finite", "global_norm", "get"})
)
def test_tree_arithmetic(name):
    theirs = getattr(optax.tree, name, None) or getattr(optax, name)
    assert_close(getattr(gradtx.tree, name)(*CALLS[name]), theirs(*CALLS[name]), rtol=1e-12)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("size", [0.5, 50.0])
@pytest.mark.parametrize("name", gradtx.projections.__all__)
@pytest.mark.exhaustive
def test_projections_and_their_derivatives(name, size):
    kind = name.removeprefix("projection_")
    bounds = gradtx.tree.full_like(X, -0.2), gradtx.tree.full_like(X, size)
    others = {"non_negative": (), "box": bounds, "vector": (Y,)}
    others |= dict.fromkeys(("hyperplane", "halfspace"), (Y, size - 9))
    arguments = others.get(kind, (size,))
    theirs = getattr(optax.projections, name)
    if kind == "hypercube":
        # optax's takes a single array only.
        def theirs(tree, scale):
            return jax.tree.map(lambda x: optax.projections.projection_hypercube(x, scale), tree)

    def result(project):
        return jax.jvp(lambda x: project(x, *arguments), (X,), (draw(2, float),))

    assert_close(result(getattr(gradtx.projections, name)), result(theirs), 1e-10, 1e-13)
