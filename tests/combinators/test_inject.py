import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import gradtx
from gradtx import inject_hyperparams as inject
from tests.contract.catalogue import build, public_factories, required_arguments
from tests.support import assert_close, draw, draws, stack, train

RATES = [0.5, 0.25, 0.125]
FALLING = gradtx.linear_schedule(4.0, 0.0, 4)
PLAIN = {"chain", "named_chain", "scale_by_muon", "scale_by_normuon", "inject_hyperparams"}


def descended(rates):
    """Where SGD ends, by the closed form."""
    steps = [gradtx.tree.scale(-rate, g) for rate, g in zip(rates, draws(3), strict=True)]
    return gradtx.tree.add(draw(0), *steps)


def clipped_sgd():
    return gradtx.chain(gradtx.clip(100.0), inject(gradtx.sgd)(learning_rate=1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(public_factories().keys() - PLAIN))
def test_every_factory_can_be_injected(name):
    factory = public_factories()[name]
    plain, injected = build(name, factory), build(name, inject(factory))

    def program(tx):
        return jax.eval_shape(lambda p: train(tx, p, [p])[0], draw(0))

    assert program(injected) == program(plain)
    given = required_arguments(factory)
    stored = jax.eval_shape(injected.init, draw(0)).hyperparams
    assert "learning_rate" in stored or "learning_rate" not in given


@pytest.mark.parametrize("form", [float, np.float64, jnp.asarray, jnp.float32])
def test_a_rate_changes_under_a_train_state_with_one_trace(form):
    traces = []

    @jax.jit
    def step(run, grads):
        traces.append(1)
        return run.apply_gradients(grads=grads)

    run = TrainState.create(apply_fn=None, params=draw(0), tx=clipped_sgd())
    run = run.replace(step=jnp.int32(0))
    for rate, grads in zip(RATES, draws(3), strict=True):
        run.opt_state[1].hyperparams["learning_rate"] = form(rate)
        run = step(run, grads)
    assert_close(run.params, descended(RATES))
    assert len(traces) == 1


def test_a_rate_changes_inside_a_scan():
    tx = clipped_sgd()

    def body(carry, given):
        (params, state), (rate, grads) = carry, given
        state = gradtx.tree.set(state, learning_rate=rate)
        return gradtx.apply_gradients(tx, grads, state, params), state.hyperparams

    start = draw(0), tx.init(draw(0))
    (params, _), logged = jax.lax.scan(body, start, (np.float32(RATES), stack(draws(3))))
    assert_close(params, descended(RATES))
    assert logged["learning_rate"].tolist() == RATES


def test_a_rate_changes_under_nnx_inside_and_outside_jit():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, traces = nnx.Dict({k: nnx.Param(jnp.asarray(x)) for k, x in draw(0).items()}), []
    optimizer = nnx.Optimizer(model, clipped_sgd(), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, grads):
        traces.append(1)
        optimizer.update(model, nnx.State({k: nnx.Param(g) for k, g in grads.items()}))
        rate = optimizer.opt_state.hyperparams["learning_rate"]
        rate[...] = rate[...] / 2

    optimizer.opt_state.hyperparams["learning_rate"] = RATES[0]
    for grads in draws(3):
        step(model, optimizer, grads)
    assert_close(nnx.to_pure_dict(nnx.state(model)), descended(RATES))
    assert len(traces) == 1


@pytest.mark.parametrize("store", ["flax", "no target", "pickle"])
def test_a_value_that_was_set_is_saved_with_the_state(store):
    tx = clipped_sgd()
    state = tx.init(0.0)
    state.hyperparams["learning_rate"] = 0.25
    restored = {
        "flax": lambda: serialization.from_bytes(tx.init(0.0), serialization.to_bytes(state)),
        "no target": lambda: serialization.msgpack_restore(serialization.to_bytes(state)),
        "pickle": lambda: pickle.loads(pickle.dumps(state)),
    }[store]()
    assert tx.update(1.0, restored)[0] == -0.25


def test_a_schedule_logs_the_last_value_and_counts_only_real_updates():
    tx = gradtx.MultiSteps(inject(gradtx.sgd)(FALLING), 2)
    params, state = train(tx, 0.0, [1.0] * 4)
    assert params == -4 - 3
    assert state.inner_opt_state.hyperparams["learning_rate"] == 3
    assert gradtx.get_hyperparameter(tx, "learning_rate", state) == 2


def test_a_factory_of_your_own_with_keywords_masks_and_a_hand_written_link():
    def make(lib, rate, mask, seed=3, **options):
        shift = lib.stateless(lambda g, _: jax.tree.map(lambda x: x + seed, g))
        return lib.chain(shift, lib.adamw(2 * rate, mask=mask, **options))

    def mask(params):
        return {"b": False, "w": True}

    ours = inject(functools.partial(make, gradtx), "mask")(FALLING, mask, weight_decay=0.01)
    theirs = make(optax, 1.0, mask, weight_decay=0.01 / 2)
    theirs = optax.chain(theirs, optax.scale_by_schedule(FALLING))
    state = ours.init(draw(0))
    assert state.hyperparams["seed"].dtype == np.int32
    state = state._replace(hyperparams={**state.hyperparams, "weight_decay": 0.01 / 2})
    expected = train(theirs, draw(0), draws(3), lib=optax)[0]
    assert_close(train(ours, draw(0), draws(3), state)[0], expected, 1e-4)


def test_16_bit_params_keep_their_master_weights_and_exact_decays():
    params = draw(0, jnp.bfloat16)
    plain, injected = (train(f(1e-4), params, draws(3)) for f in (gradtx.adam, inject(gradtx.adam)))
    assert injected[1].hyperparams["b2"] == np.float32(0.999)
    assert_close(injected[1].unrounded, plain[1].unrounded, 1e-6)


def test_a_meta_gradient_reaches_the_values_through_init_too():
    def final(tx):
        return train(tx, 0.0, [3.0])[0]

    slopes = jax.grad(final)(inject(gradtx.adagrad)(2.0, 7.0, 0.0))
    # The step is −2·3/√(7 + 3²).
    assert_close(gradtx.get_hyperparameter(slopes, "learning_rate"), -3 / 4)
    assert_close(gradtx.get_hyperparameter(slopes, "initial_accumulator_value"), 3 / 64)


def test_a_stateful_schedule_reads_the_extra_arguments():
    class Halving:
        def init(self):
            return jnp.ones(())

        def update(self, state, *, worse):
            return jnp.where(worse, state / 2, state)

        def __call__(self, state, **_):
            return state

    tx = inject(gradtx.sgd)(Halving())
    state, steps = tx.init(0.0), []
    for worse in (True, False, True):
        step, state = tx.update(1.0, state, worse=worse)
        steps.append(step)
    assert steps == [-1, -0.5, -0.5]


@pytest.mark.parametrize("rate", [0.1, optax.linear_schedule(0.1, 0.0, 9)])
def test_from_optax_carries_the_values_over(rate):
    def make(lib):
        return lib.chain(lib.clip(1.0), lib.inject_hyperparams(lib.adamw)(rate))

    params, old = train(make(optax), draw(0), draws(2), lib=optax)
    old[1].hyperparams["weight_decay"] = jnp.float32(0.5)
    state = gradtx.from_optax(make(gradtx), old, params)
    expected = train(make(optax), params, draws(2), old, optax)[0]
    assert_close(train(make(gradtx), params, draws(2), state)[0], expected, 1e-4)


def test_mistakes_are_refused_with_the_cure():
    tx = inject(gradtx.sgd)(0.1)
    with pytest.raises(KeyError, match=r"'lr' is not an injected.*learning_rate"):
        tx.init(0.0).hyperparams["lr"] = 0.2
    with pytest.raises(ValueError, match=r"state.hyperparams\['learning_rate'\] = value"):
        gradtx.set_hyperparameter(tx, "learning_rate", 0.2)
    with pytest.raises(ValueError, match="static_args has"):
        inject(gradtx.sgd, "lr")
    with pytest.raises(ValueError, match="learning_rate must be"):
        inject(gradtx.sgd)(-1.0)
    with pytest.raises(AttributeError, match="Build the optimizer with inject_hyperparams"):
        _ = gradtx.sgd(0.1).init(0.0).hyperparams
    branching = inject(lambda decay: gradtx.trace(decay) if decay else gradtx.identity())(0.5)
    with pytest.raises(TypeError, match="name it in static_args"):
        jax.jit(branching.update)(1.0, branching.init(0.0))
    with pytest.raises(ValueError, match=r"at first, and .* now"):
        branching.update(1.0, gradtx.tree.set(branching.init(0.0), decay=0.0))
