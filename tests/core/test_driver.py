import collections
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.support import assert_close, draw, draws, outputs, train


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, with_pmap=True)
    def test_a_first_adam_step(self):
        tx, params = gradtx.adamw(0.1, weight_decay=0.5), jnp.array([2.0, 0.0])
        state = self.variant(tx.init)(params)
        updates, _ = self.variant(tx.update)(jnp.array([3.0, -1.0]), state, params)
        assert_close(updates, np.array([-0.2, 0.1]))


def test_importing_needs_no_optional_package():
    code = "import gradtx, sys; print({'optax', 'flax', 'equinox', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_hyperparameter_may_be_a_prefix_tree_of_numbers_arrays_and_schedules():
    grads = {"a": {"x": 1.0, "y": 1.0}, "b": np.ones((2, 2), np.float32), "c": 1.0}
    rates = {"a": 1, "b": np.array([2, 3]), "c": gradtx.linear_schedule(0, 8, 2)}
    expected = {"a": {"x": -1.0, "y": -1.0}, "b": -np.array([[2, 3], [2, 3]]), "c": -4.0}
    assert_close(outputs(gradtx.sgd(rates), [grads, grads])[1], expected)


@pytest.mark.parametrize("wrap", [lambda tx: tx, gradtx.count_per_leaf])
def test_decays_may_differ_by_leaf_and_by_element(wrap):
    decays = {"b": np.array([0.0, 0.5, 0.9]), "w": lambda count: 0.7}
    result = outputs(wrap(gradtx.ema(decays)), draws(2))[1]
    first, second = draws(2)
    for name, decay in {"b": decays["b"], "w": 0.7}.items():
        assert_close(result[name], (decay * first[name] + second[name]) / (1 + decay))


@pytest.mark.parametrize(
    ("rate", "complaint"),
    [
        ({"b": 0.1}, r"learning_rate has no value for params\['w'\]"),
        ({"b": 0.1, "w": 0.1, "x": 0.1}, r"names params\['x'\], which does not exist"),
        (np.ones((2, 3)), r"shape \(2, 3\), which does not fit params\['b'\]"),
    ],
)
def test_a_hyperparameter_that_does_not_fit_is_named(rate, complaint):
    with pytest.raises(ValueError, match=complaint):
        gradtx.sgd(rate).init(draw(0))


def test_a_negative_rate_points_to_ascent():
    with pytest.raises(ValueError, match=r"adam: learning_rate must be .* -0.1.*scale\(-1\)"):
        gradtx.adam(-0.1)


def test_params_are_needed_only_where_they_are_read():
    tx = gradtx.adamw(0.1)
    with pytest.raises(ValueError, match="adamw: add_decayed_weights needs the params"):
        tx.update(1.0, tx.init(0.0))
    assert_close(outputs(gradtx.adamw(0.1, weight_decay=0), [1.0]), [-0.1])


def test_without_params_the_state_checks_the_shape():
    tx = gradtx.adam(0.1)
    with pytest.raises(
        ValueError, match=r"params\['w'\] needs a state of shape \(1,\), but its state .*\(3,\)"
    ):
        tx.update({"w": np.ones(1)}, tx.init({"w": np.ones(3)}))


def test_a_decay_that_leaves_zero_compiles_nothing(compilations):
    train(gradtx.adamw(0.1, weight_decay=0), draw(0), draws(2))
    compilations.clear()
    train(gradtx.adamw(1, weight_decay=np.float32(0.5)), draw(0), draws(2))
    assert not compilations


def test_none_may_stand_for_a_subtree_and_containers_may_differ():
    params = collections.OrderedDict(z=(1.0, 2.0), a={"x": 3.0, "y": 4.0})
    tx = gradtx.sgd(1.0, momentum=0.5)
    for given in (params, None):
        updates, state = tx.update({"a": None, "z": [1.0, 2.0]}, tx.init(params), given)
        assert updates == {"a": None, "z": [-1, -2]}
        assert state.trace == {"z": (1, 2), "a": {"x": 0, "y": 0}}
    assert gradtx.apply_updates(params, updates) == {"z": (0, 0), "a": params["a"]}


def test_leaves_that_are_no_floats_come_back_as_they_were():
    others = {"act": jnp.tanh, "name": "net", "flag": True, "size": 3}
    params = others | {"w": 1.0, "key": jax.random.key(0), "bytes": np.zeros(2, np.uint8)}
    no_gradient = {"key": np.zeros((), jax.dtypes.float0), "bytes": np.zeros(2, np.uint8)}
    grads = dict.fromkeys(others) | no_gradient | {"w": 2}
    end, _ = train(gradtx.adamw(0.5, weight_decay=0), params, [grads])
    assert all(end[name] is params[name] for name in [*others, "key"])
    assert end["bytes"].dtype == np.uint8
    assert_close(end["w"], 0.5)


def test_a_float_change_to_an_integer_leaf_is_refused():
    params, change, tx = {"n": np.arange(2)}, {"n": np.full(2, 0.5)}, gradtx.sgd(1.0)
    with pytest.raises(ValueError, match=r"gradient of params\['n'\] is float32, but .* int32"):
        tx.update(change, tx.init(params), params)
    with pytest.raises(ValueError, match=r"update of params\['n'\] is float32, but .* int32"):
        gradtx.apply_updates(params, change)
    with pytest.raises(ValueError, match=r"params\['n'\] is int32. Make it a float"):
        tx.update(params, tx.init(change))


def test_apply_updates_refuses_to_broadcast_and_keeps_dtypes():
    with pytest.raises(ValueError, match=r"params\[0\] has shape \(3, 1\)"):
        gradtx.apply_updates([np.ones(3)], [np.ones((3, 1))])
    with pytest.raises(ValueError, match=r"lacks params\[1\]"):
        gradtx.apply_updates([1.0, 1.0], [1.0])
    assert gradtx.apply_updates(np.float16(1), np.float32(1)).dtype == np.float16


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_params_give_sharded_state_and_the_same_step(axis_type):
    def build(lib):
        return lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(0.1))

    mesh = jax.make_mesh((4,), ("x",), (axis_type,))
    sharding, shapes = jax.NamedSharding(mesh, jax.P("x")), {"b": (8,), "w": (4, 3)}
    params, gradients = draw(0, shapes=shapes), draws(2, shapes=shapes)
    expected, _ = train(build(optax), params, gradients, lib=optax)
    params, gradients = jax.device_put((params, gradients), sharding)
    assert jax.jit(build(gradtx).init)(params).nu["w"].sharding.is_equivalent_to(sharding, 2)
    assert_close(train(build(gradtx), params, gradients)[0], expected, rtol=1e-4)


def test_an_array_of_decays_survives_being_traced_twice():
    tx = gradtx.ema(jnp.array([0.5, 0.75]), debias=False)
    state = jax.jit(tx.init)(jnp.zeros(2))
    for update in (tx.update, jax.jit(tx.update), jax.jit(lambda g, s: tx.update(g, s))):
        assert update(jnp.ones(2), state)[0].tolist() == [0.5, 0.25]


def test_a_scalar_array_becomes_a_python_float():
    assert [type(x) for x in jax.tree.leaves(gradtx.sgd(jnp.sqrt(2.0)))] == [float]


def test_without_jit_a_schedule_function_is_called_at_every_step(compilations):
    rates = {"early": 1.0}
    state, steps = gradtx.sgd(1.0).init(0.0), []
    for rate in (1.0, 2.0, 3.0):
        rates["early"] = rate
        compilations.clear()
        update, state = gradtx.sgd(lambda n: rates["early"] if n < 2 else 9.0).update(1.0, state)
        steps.append(float(update))
    assert steps == [-1, -2, -9]
    assert not compilations


def test_a_function_among_the_extra_arguments_is_called_at_every_step():
    tx = gradtx.chain((lambda _: (), lambda g, state, params, read: (g * read(), state)))
    batches = [2.0, 3.0]
    assert [tx.update(1.0, tx.init(0.0), read=batches.pop)[0] for _ in range(2)] == [3, 2]


def test_a_traced_decay_that_rounds_to_1_still_takes_a_first_step():
    tx = gradtx.adam(0.1, b2=gradtx.constant_schedule(1 - 1e-9))
    assert_close(outputs(tx, [1.0]), [-0.1])


def test_weight_decay_may_follow_the_rate():
    tx = gradtx.chain(gradtx.sgd(1.0), gradtx.add_decayed_weights(-0.25))
    assert train(tx, 4.0, [1.0])[0] == 2


RECIPES = {
    "clipped": lambda lib: lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(0.1)),
    "gathered": lambda lib: lib.MultiSteps(lib.lion(0.1), 1),
}


@pytest.mark.parametrize("name", RECIPES)
def test_exports_with_a_symbolic_shape(name):
    def one_step(lib, params):
        return train(RECIPES[name](lib), params, [params], lib=lib)[0]

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda params: one_step(gradtx, params)))(shape)
    params = jnp.arange(6.0).reshape(2, 3)
    assert_close(exported.call(params), one_step(optax, params))


def test_a_traced_decay_of_zero_says_why_it_needs_the_params():
    tx = gradtx.adamw(0.1, weight_decay=0.0)
    with pytest.raises(ValueError, match=r"needs the params.*if that is traced"):
        jax.jit(lambda tx, state: tx.update(1.0, state))(tx, tx.init(0.0))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_ref_is_refused_with_what_to_pass(wrap):
    tx, values = gradtx.adam(0.1), {"w": jnp.ones(2)}
    refs, state = jax.tree.map(jax.new_ref, values), tx.init(values)
    for use in (
        tx.init,
        lambda p: tx.update(values, state, p),
        lambda p: gradtx.apply_updates(p, p),
    ):
        with pytest.raises(TypeError, match=r"is a jax.Ref. Pass its value"):
            wrap(use)(refs)


def test_a_python_scalar_in_an_inner_state_can_be_restarted():
    counting = lambda _: 0, lambda g, n, params=None: (g * (n + 1), n + 1)
    tx = gradtx.lookahead(counting, 2, 1.0, reset_state=True)
    assert train(tx, 0.0, [1.0] * 4)[0] == 1 + 2 + 1 + 2
