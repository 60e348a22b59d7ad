"""Links that optax lacks, against closed forms, and edges of those that it has."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.support import assert_close, draw, draws, outputs, train


@pytest.mark.parametrize(
    "inner", [gradtx.trace(0.9), gradtx.sgd(1.0, 0.9)], ids=["direction", "step"]
)
def test_cautious_drops_what_goes_against_the_gradient(inner):
    gradients = [np.float32([1, 1, 1, 1]), np.float32([-0.1, -2, 1, 0])]
    expected = np.array([0, -1.1, 1.9, 0]) * 2 * (1 if inner.name == "trace" else -1)
    assert_close(outputs(gradtx.cautious(inner), gradients)[1], expected)


def test_cautious_asks_when_it_cannot_tell_downhill():
    with pytest.raises(ValueError, match="makes_steps must be given"):
        gradtx.cautious(optax.adam(0.1))


def test_graft_takes_one_direction_and_the_others_length():
    direction, size = (outputs(tx, draws(3))[-1] for tx in (gradtx.sgd(1.0, 0.5), gradtx.adam(0.1)))
    expected = {k: d * np.linalg.norm(size[k]) / np.linalg.norm(d) for k, d in direction.items()}
    for inner in (gradtx.sgd(1.0, 0.5), gradtx.trace(0.5)):
        assert_close(outputs(gradtx.graft(inner, gradtx.adam(0.1)), draws(3))[-1], expected)


@pytest.mark.parametrize(("decay", "weights"), [(None, [1, 1, 1]), (0.5, [1, 2, 4])])
def test_average_params(decay, weights):
    tx = gradtx.chain(gradtx.sgd(1.0), gradtx.average_params(decay))
    _, state = train(tx, 0.0, [-1.0, -2.0, -4.0])
    assert_close(state.average, np.average([1, 3, 7], weights=weights))


def test_asgd_averages_from_t0():
    tx = gradtx.dialects.torch.asgd(1.0, lambd=0.0, t0=1)
    assert_close(train(tx, 0.0, [-1.0] * 5)[1].ax, np.mean([3, 4, 5]))


def test_zero_nans_keeps_infinities_and_reports():
    tx, grads = (
        gradtx.zero_nans(),
        {"a": np.float32([np.nan, 1]), "b": np.float32([np.inf, -np.inf])},
    )
    updates, state = tx.update(grads, tx.init(grads))
    assert_close(updates, {"a": np.array([0, 1]), "b": grads["b"]})
    assert state.found_nan == {"a": True, "b": False}


def test_radam_in_float32_is_within_a_thousandth_of_float64():
    for b2 in (0.999, 0.99999):
        single = outputs(gradtx.radam(0.1, b2=b2), [np.float32(1)] * 12)
        with jax.enable_x64():
            assert_close(single, outputs(optax.radam(0.1, b2=b2), [jnp.ones(())] * 12), rtol=1e-3)


@pytest.mark.parametrize("key", [5, jax.random.key(5), jax.random.PRNGKey(5)], ids=str)
def test_any_form_of_key_gives_the_same_noise_also_when_traced(key):
    def noise(key):
        return outputs(gradtx.add_noise(4.0, 0.0, key), [jnp.zeros(4000)] * 2)

    first, second = noise(key)
    assert_close([first, second], noise(np.int64(5)), rtol=0)
    assert_close(jax.jit(noise)(key), [first, second], atol=1e-5)
    assert_close((first.std(), np.corrcoef(first, second)[0, 1]), (2, 0), atol=0.06)


def test_privacy_needs_a_key_and_examples():
    with pytest.raises(ValueError, match="key must be given"):
        gradtx.dpsgd(0.1, 1.0, 1.0)
    tx, params = gradtx.dpsgd(0.1, 1.0, 1.0, key=0), draw(0)
    with pytest.raises(ValueError, match="Each example's gradient is needed"):
        tx.update(params, tx.init(params), params)
    with pytest.raises(ValueError, match=r"have the sizes \[\(4,\), \(5,\)\]"):
        tx.update(draw(1, shapes={"b": (4, 3), "w": (5, 2, 3)}), tx.init(params), params)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        gradtx.mechanize(gradtx.sgd(0.1)),
        gradtx.prodigy(),
        gradtx.schedule_free_sgd(1e-3),
        gradtx.madgrad(1e-4),
        gradtx.lookahead(gradtx.sgd(1e-3), 3, 0.5),
        gradtx.sam(gradtx.sgd(1e-3), gradtx.sgd(0.05)),
    ],
    ids=lambda tx: tx.name,
)
def test_rules_that_subtract_params_lose_nothing_in_16_bits(tx):
    ends = [
        gradtx.meta.unroll(
            lambda p, _: jnp.sum((p - 0.5) ** 2), tx, jnp.ones(2, dtype), steps=600
        ).params
        for dtype in (jnp.bfloat16, jnp.float32)
    ]
    assert ends[1][0] < 0.95
    assert_close(*ends, rtol=0.03)


def rosenbrock(x, steepness=100.0):
    return jnp.sum(steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize(
    "options",
    [{}, {"linesearch": gradtx.scale_by_backtracking_linesearch(30, store_grad=True)}],
    ids=["zoom", "backtracking"],
)
def test_lbfgs_solves_rosenbrock_in_float32_with_arguments_for_the_loss(options):
    tx = gradtx.lbfgs(**options)

    def step(carry, _):
        x, state = carry
        value, grad = gradtx.value_and_grad_from_state(rosenbrock)(x, 10.0, state=state)
        extra = {"value": value, "grad": grad, "value_fn": rosenbrock, "steepness": 10.0}
        updates, state = tx.update(grad, state, x, **extra)
        return (gradtx.apply_updates(x, updates), state), None

    (x, _), _ = jax.lax.scan(step, (jnp.zeros(6), tx.init(jnp.zeros(6))), length=120)
    assert_close(x, np.ones(6), rtol=1e-3)


@pytest.mark.parametrize(
    "search", [gradtx.scale_by_zoom_linesearch, gradtx.scale_by_backtracking_linesearch]
)
def test_a_search_that_finds_only_nans_stands_still_and_says_so(search, capsys):
    tx = gradtx.chain(gradtx.sgd(1.0), search(2, verbose=True))
    extra = {"value": 0.0, "grad": 1.0, "value_fn": lambda x: jnp.sqrt(x)}
    assert tx.update(1.0, tx.init(0.0), 0.0, **extra)[0] == 0
    jax.effects_barrier()
    assert "found no good rate" in capsys.readouterr().out


def test_sophia_prints_its_unclipped_share(capsys):
    tx = gradtx.sophia(0.1, verbose=True, print_win_rate_every_n_steps=1)
    grads = jnp.array([0.0, 1.0])
    tx.update(grads, tx.init(grads), grads, obj_fn=jnp.sum)
    jax.effects_barrier()
    assert "0.5 of the elements" in capsys.readouterr().out


def test_signs_are_followed_through_compositions():
    ascending = gradtx.dialects.torch.adam(lr=0.1, maximize=True)
    assert_close(outputs(gradtx.cautious(ascending), [1.0]), [0.1])
    assert_close(outputs(gradtx.cautious(gradtx.rprop(0.1)), [1.0] * 2), [-0.1, -0.12])
    steps = outputs(gradtx.shampoo(0.1, grafting=gradtx.adam(1.0)), [np.ones((1, 1))])
    assert_close(steps, [np.full((1, 1), -0.1)])
    with pytest.raises(ValueError, match="flip must be given"):
        gradtx.graft(optax.scale_by_adam(), gradtx.sgd(0.1))
    with pytest.raises(ValueError, match="base_optimizer must be a direction"):
        gradtx.galore(0.1, base_optimizer=gradtx.adam(1.0))


@pytest.mark.parametrize("pattern", [[None, 1.0], [1.0, None, None, 1.0]], ids=["late", "early"])
def test_sam_returns_a_leaf_that_misses_a_gradient(pattern):
    tx = gradtx.sam(gradtx.sgd(0.1), gradtx.sgd(1.0))
    assert_close(train(tx, [5.0, 5.0], [[1.0, g] for g in pattern])[0][1], 4.9)


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.mechanize(gradtx.sgd(1.0), s_init=0.01),
        gradtx.shampoo(0.1, grafting=None),
        gradtx.galore(0.1),
    ],
    ids=lambda tx: tx.name,
)
@pytest.mark.parametrize("first", [None, np.zeros((1, 1))], ids=["none", "zero"])
def test_a_leaf_that_joins_late_takes_a_modest_step_downhill(tx, first):
    one = np.ones((1, 1))
    params, _ = train(tx, [5 * one] * 2, [[one, first], [one, one]])
    assert 4.8 < params[1].item() < 5


def test_a_skipped_step_leaves_slow_params_alone():
    tx = gradtx.MultiSteps(gradtx.lookahead(gradtx.sgd(0.1), 3, 0.5), 2)
    params = gradtx.LookaheadParams(0.0, 1.0)
    assert tuple(tx.update(1.0, tx.init(params), params)[0]) == (0, 0)


def test_entries_are_found_inside_other_states():
    state = optax.chain(optax.clip(1.0), gradtx.sgd(0.1, 0.5), gradtx.lbfgs()).init(jnp.ones(2))
    assert gradtx.tree.get({"opt": state}, "trace") is state[1].trace
    assert gradtx.tree.get(state, "absent", 7) == 7
    assert gradtx.tree.get(state, "count", filtering=lambda path, _: path[0].idx == 1) == 0
    with pytest.raises(KeyError, match="several places"):
        gradtx.tree.get(state, "count")
    assert gradtx.value_and_grad_from_state(jnp.sum)(jnp.ones(2), state=state)[0] == 2


def test_flatten_names_the_leaf_without_a_gradient():
    tx, params = gradtx.flatten(gradtx.adam(0.1)), {"a": jnp.ones(2), "b": jnp.ones(3)}
    with pytest.raises(ValueError, match=r"flatten was given None for params\['b'\]"):
        tx.update(params | {"b": None}, tx.init(params), params)
