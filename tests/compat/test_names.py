"""Each of optax's public names is here, in the same namespace and with the same signature."""

import enum
import importlib
import inspect
import pickle
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import gradtx
from tests.support import assert_close, draw

NAMESPACES = (
    *("", ".contrib", ".losses", ".microbatching", ".projections", ".schedules"),
    *(".second_order", ".transforms", ".tree", ".tree_utils"),
)
LEFT_OUT = {"assignment", "experimental", "perturbations"}
PAIRS = {
    f"{space}.{name}"[1:]: (item, getattr(importlib.import_module(f"gradtx{space}"), name, None))
    for space in NAMESPACES
    for name, item in vars(importlib.import_module(f"optax{space}")).items()
    if not name.startswith("_") and name not in ("functools", "typing")
}


def test_only_what_is_neither_an_optimizer_nor_a_loss_is_absent():
    assert {name for name, (_, ours) in PAIRS.items() if ours is None} == LEFT_OUT
    for name in LEFT_OUT:
        with pytest.raises(AttributeError, match="optax's works beside gradtx"):
            getattr(gradtx, name)


def test_a_name_in_several_namespaces_is_one_object():
    ours_for = {}
    for name, (theirs, ours) in PAIRS.items():
        if inspect.isfunction(theirs) or inspect.isclass(theirs):
            assert ours_for.setdefault(theirs, ours) is ours, name


def test_a_state_class_has_the_fields_of_optaxs():
    classes = {k: pair for k, pair in PAIRS.items() if k.endswith(("State", "Info", "Every"))}
    del classes["OptState"]
    assert len(classes) > 70
    assert [k for k, (theirs, ours) in classes.items() if theirs._fields != ours._fields] == []


# optax stores these in float32 whatever the leaf, and so loses float64 and complex ones.
WIDER = {"MultiSteps": "accumulator_dtype", "adafactor": "dtype_momentum"}
WIDER["scale_by_distance_over_gradients"] = "param_dtype"
SHARED = [
    name
    for name, (theirs, ours) in PAIRS.items()
    if callable(ours) and not name.startswith(("tree_utils.", "transforms."))
    if name.split(".")[-1][0].islower() or name == "MultiSteps"
]


@pytest.mark.parametrize("name", SHARED)
def test_signatures(name):
    def arguments(function):
        def shown(p):
            is_object = callable(p.default) or hasattr(p.default, "update")
            if isinstance(p.default, enum.Enum):
                return p.default.name
            return None if p.name == WIDER.get(name) else "object" if is_object else p.default

        return [(p.name, p.kind, shown(p)) for p in inspect.signature(function).parameters.values()]

    theirs, ours = map(arguments, PAIRS[name])
    assert [argument for argument in ours if argument in theirs] == theirs
    added = [argument for argument in ours if argument not in theirs]
    assert all(kind is inspect.Parameter.KEYWORD_ONLY for _, kind, _ in added)


X, Y = draw(0, float), draw(1, float)
SEARCHES = {"get", "get_all_with_path", "map_params", "set"}  # see tests/compat
CALLS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "vdot", "cast_like", "allclose"), (X, Y)),
    **dict.fromkeys(("conj", "real", "zeros_like", "ones_like", "size", "sum", "max", "min"), (X,)),
    "batch_shape": (X, (2, 1)),
    "unwrap_random_key_data": ([jax.random.key(3), X],),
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
    "name", sorted(set(gradtx.tree.__all__) - {"all_finite", "global_norm", "dtype"} - SEARCHES)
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


def test_a_name_that_loads_late_is_the_one_that_a_type_checker_sees():
    source, seen = inspect.getsource(gradtx), {"__name__": "seen"}
    exec(source.replace("if TYPE_CHECKING:", "if True:"), seen)
    assert [name for name in gradtx.__all__ if getattr(gradtx, name) is not seen[name]] == []


@pytest.mark.exhaustive
def test_a_new_process_reads_a_pickled_state_of_a_rule_that_it_has_not_loaded():
    state = gradtx.madgrad(0.1).init({"x0": np.ones(2)})
    script = "import pickle, sys; print(list(pickle.load(sys.stdin.buffer).x0))"
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(state))
    assert output.strip() == b"['x0']"
