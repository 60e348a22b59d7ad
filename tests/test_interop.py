"""gradtx inside Flax, Equinox and optax."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import gradtx
from tests.support import assert_close, draw, draws, train

X = np.random.default_rng(0).standard_normal((16, 3), np.float32)
Y = X @ np.float32([[1, -1], [2, 0], [0, 1]])


def recipe(lib, mask):
    rate = lib.warmup_cosine_decay_schedule(0.02, 0.1, 2, 40)
    inner = lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(rate, weight_decay=0.1, mask=mask))
    tx = lib.MultiSteps(lib.apply_if_finite(inner, 3), 2)
    return tx.gradient_transformation()


def matrices(params):
    return jax.tree.map(lambda p: p.ndim == 2, params)


def squared_error(predict):
    return jnp.mean((predict(X) - Y) ** 2)


def assert_trains_like_optax(run, mask):
    losses = run(recipe(gradtx, mask))
    assert losses[-1] < losses[0] / 2
    assert_close(losses, run(recipe(optax, matrices)), rtol=1e-3)


@pytest.fixture
def nnx():
    reason = "the latest Flax NNX does not import on this JAX"
    return pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError)


@pytest.mark.parametrize("kind", ["pattern", "function", "tree"])
def test_flax_nnx(nnx, kind):
    def build():
        return nnx.Linear(3, 2, rngs=nnx.Rngs(0))

    @nnx.jit
    def train_step(model, optimizer):
        loss, grads = nnx.value_and_grad(squared_error)(model)
        optimizer.update(model, grads)
        return loss

    def run(tx):
        model = build()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        return [train_step(model, optimizer) for _ in range(30)]

    masks = {"pattern": "kernel", "function": matrices, "tree": matrices(nnx.state(build()))}
    assert_trains_like_optax(run, masks[kind])


def test_flax_nnx_in_bfloat16_without_jit_and_with_a_new_rate(nnx):
    model = nnx.Linear(1, 1, use_bias=False, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model.kernel[...] = jnp.ones((1, 1), jnp.bfloat16)
    optimizer = nnx.Optimizer(model, gradtx.dialects.torch.adam(1.0), wrt=nnx.Param)
    optimizer.tx = gradtx.set_hyperparameter(optimizer.tx, "lr", 1e-3)
    for _ in range(20):
        optimizer.update(model, nnx.grad(lambda m: m.kernel[...].sum())(model))
    assert_close(model.kernel[0, 0], 0.98, rtol=0.002)


def test_flax_train_state():
    model = nn.Dense(2)

    @jax.jit
    def train_step(state):
        loss, grads = jax.value_and_grad(lambda p: squared_error(lambda x: model.apply(p, x)))(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    def run(tx):
        state = TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), X), tx=tx)
        return jax.lax.scan(lambda state, _: train_step(state), state, length=30)[1]

    assert_trains_like_optax(run, "kernel")


def test_train_states_with_array_hyperparameters_compare_by_value():
    apply = jax.jit(lambda state: state.apply_gradients(grads={"w": jnp.ones(2)}).params["w"])
    for rates in ([1, 2], [1, 2], [1, 3]):
        tx = gradtx.sgd(jnp.array(rates))
        state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(2)}, tx=tx)
        assert (-apply(state)).tolist() == rates


@pytest.mark.parametrize("kind", ["pattern", "callable tree"])
def test_equinox(kind):
    start = eqx.nn.MLP(3, 2, 8, 1, key=jax.random.key(0))

    def run(tx):
        @eqx.filter_jit
        def train_step(model, state):
            loss, grads = eqx.filter_value_and_grad(lambda m: squared_error(jax.vmap(m)))(model)
            updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
            return eqx.apply_updates(model, updates), state, loss

        model, state, losses = start, tx.init(eqx.filter(start, eqx.is_array)), []
        for _ in range(30):
            model, state, loss = train_step(model, state)
            losses.append(loss)
        return losses

    tree = matrices(eqx.filter(start, eqx.is_array))
    assert_trains_like_optax(run, "weight" if kind == "pattern" else tree)


def test_an_equinox_model_needs_no_filter_and_may_be_a_tree_of_rates():
    model = eqx.nn.MLP(3, 2, 8, 1, key=jax.random.key(0))
    grads = eqx.filter_grad(lambda m: squared_error(jax.vmap(m)))(model)
    rates = jax.tree.map(lambda g: 0.1 * g.ndim, grads)
    trained, _ = train(gradtx.sgd(rates, momentum=0.5), model, [grads])
    assert trained.activation is model.activation
    assert_close(trained.layers[0].weight, model.layers[0].weight - 0.2 * grads.layers[0].weight)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda lib: optax.chain(optax.clip(1.0), lib.adam(0.1)),
        lambda lib: optax.chain(optax.masked(lib.scale_by_adam(), matrices), lib.sgd(0.1)),
        lambda lib: optax.MultiSteps(lib.adamw(0.1), 2),
        lambda lib: optax.inject_hyperparams(lib.adamw)(optax.linear_schedule(0.1, 0, 9)),
    ],
    ids=["chain", "masked", "MultiSteps", "inject_hyperparams"],
)
def test_inside_optaxs_wrappers(wrap):
    def end(tx):
        tx = optax.GradientTransformation(tx.init, jax.jit(tx.update))
        return train(tx, draw(0), draws(4), lib=optax)[0]

    assert_close(end(wrap(gradtx)), end(wrap(optax)), rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_tree_map_params_finds_the_slots(dtype):
    tx = gradtx.MultiSteps(gradtx.adamw(0.1, mask={"b": False, "w": True}), 2)
    state, labels = tx.init(jax.tree.map(lambda p: p.astype(dtype), draw(0))), {"b": "B", "w": "W"}
    mapped = optax.tree_map_params(
        tx, lambda _, label: label, state, labels, transform_non_params=lambda _: "other"
    )
    assert mapped.mu == mapped.nu == mapped.acc_grads == labels
    assert mapped.count == mapped.mini_step == "other"


def test_to_optax_passes_on_the_extra_arguments_that_are_wanted():
    class scale_by_loss(gradtx.Rule):
        extra_args = ("value",)

        def direction(self, g, leaf):
            return leaf.extra["value"] * g

    tx = optax.chain(gradtx.to_optax(scale_by_loss()))
    assert tx.update(2.0, tx.init(0.0), value=3.0, for_another_link=1.0)[0] == 6


def test_an_equinox_module_as_a_schedule():
    class Constant(eqx.Module):
        w: float

        def __call__(self, count):
            return 2 * self.w

    with pytest.raises(ValueError, match="callable pytree, but no tree like the params"):
        gradtx.sgd(Constant(0.25)).init({"w": 0.0})
    tx = gradtx.sgd(jax.tree_util.Partial(Constant.__call__, Constant(0.25)))
    assert jax.tree.leaves(jax.grad(lambda tx: train(tx, 0.0, [1.0])[0])(tx)) == [-2]


def test_an_optax_link_that_cannot_take_none_is_named():
    with pytest.raises(ValueError, match=r"scale_by_adam was given None for params\['w'\]"):
        train(gradtx.chain(optax.scale_by_adam()), draw(0), [draw(1) | {"w": None}])


@pytest.mark.parametrize("tx", [gradtx.flatten(gradtx.adam(0.1)), gradtx.chain(optax.adam(0.1))])
def test_a_dropout_rate_that_has_state_but_no_gradient_is_named_with_the_cure(tx):
    model = eqx.nn.Sequential([eqx.nn.Linear(1, 1, key=jax.random.key(0)), eqx.nn.Dropout()])
    grads = eqx.filter_grad(lambda model: model[0].weight.sum())(model)
    with pytest.raises(ValueError, match=r"None for params.layers\[1\].p, .*eqx.filter"):
        train(tx, model, [grads])
    filtered = train(tx, model, [grads], tx.init(eqx.filter(model, eqx.is_array)))[0]
    frozen = train(gradtx.chain(gradtx.freeze("p"), tx), model, [grads])[0]
    for end in (filtered, frozen):
        assert end[1].p == 0.5
        assert_close(end[0].weight, model[0].weight - 0.1)
