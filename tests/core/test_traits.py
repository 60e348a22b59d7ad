"""A rule that declares what it does behaves as the built-in one. One that does not is asked."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.support import assert_close, draw, draws, outputs, scan_train, train

ONE = jnp.ones((), jnp.bfloat16)


class silent_sgd(gradtx.Rule):
    rate: gradtx.Hyper = gradtx.hyper(0.1)

    def direction(self, g, leaf):
        return -self.rate * g


class own_sgd(silent_sgd):
    returns = "step"
    supports_sparse = True


class own_decay(gradtx.Rule):
    strength: gradtx.Hyper = gradtx.hyper()

    returns = "gradient"
    decays = "strength"
    needs_params = supports_sparse = True

    def direction(self, g, leaf):
        return g + self.strength * leaf.param


def silent_function(updates, params):
    return jax.tree.map(lambda g: -0.1 * g, updates)


SILENT_PAIR = lambda _: (), lambda g, state, params=None: (silent_function(g, params), state)
UNDECLARED = {
    "rule": silent_sgd(),
    "function": gradtx.stateless(silent_function),
    "pair": gradtx.GradientTransformation(*SILENT_PAIR),
}
DECLARED = {
    "rule": own_sgd(),
    "function": gradtx.stateless(silent_function, returns="step"),
    "pair": gradtx.GradientTransformation(*SILENT_PAIR, returns="step"),
    "scale": gradtx.scale(-0.1),
}
WRAPPERS = {
    "alone": lambda tx: tx,
    "cautious": gradtx.cautious,
    "graft's direction": lambda tx: gradtx.graft(tx, gradtx.adam(0.1)),
    "graft's length": lambda tx: gradtx.graft(gradtx.scale_by_sign(), tx),
    "masked": lambda tx: gradtx.chain(gradtx.masked(tx, "w"), gradtx.freeze("b")),
    "lookahead": lambda tx: gradtx.lookahead(tx, 2, 0.5),
    "MultiSteps": lambda tx: gradtx.MultiSteps(tx, 2),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("form", DECLARED)
def test_a_declared_step_is_sgd_in_every_wrapper_and_in_16_bits(form, wrapper):
    params = draw(0) | {"w": draw(0, jnp.bfloat16)["w"]}
    gradients = jax.tree.map(lambda g: g / 100, draws(4))
    ours, sgd = (
        train(WRAPPERS[wrapper](tx), params, gradients) for tx in (DECLARED[form], gradtx.sgd(0.1))
    )
    assert_close((ours[0], ours[1].unrounded), (sgd[0], sgd[1].unrounded))
    assert (ours[1].unrounded["bfloat16"]["w"] != params["w"]).any()


REFUSING = {
    "masked": lambda tx: gradtx.masked(tx, "w").init(draw(0)),
    "adapt_learning_rate": lambda tx: gradtx.adapt_learning_rate(tx, 0.1),
    "galore": lambda tx: gradtx.galore(0.1, base_optimizer=tx),
}


@pytest.mark.parametrize("use", [*REFUSING, "16 bits"])
@pytest.mark.parametrize("form", UNDECLARED)
def test_an_undeclared_link_is_asked_what_it_returns(form, use):
    with pytest.raises(ValueError, match=r"does not declare whether it returns a step.*returns ?="):
        REFUSING.get(use, lambda tx: gradtx.chain(tx).init(ONE))(UNDECLARED[form])


@pytest.mark.parametrize("form", UNDECLARED)
def test_wrappers_that_need_the_sign_ask_for_it(form):
    with pytest.raises(ValueError, match="makes_steps must be given"):
        gradtx.cautious(UNDECLARED[form])
    with pytest.raises(ValueError, match="flip must be given"):
        gradtx.graft(gradtx.scale_by_sign(), UNDECLARED[form])


@pytest.mark.parametrize("use", REFUSING)
@pytest.mark.parametrize("tx", [own_sgd(), gradtx.sgd(0.1), optax.sgd(0.1)])
def test_a_step_is_refused_where_a_direction_belongs(tx, use):
    with pytest.raises(ValueError, match=r"outside the mask|has a learning rate of its own"):
        REFUSING[use](tx)


def test_an_undeclared_link_needs_no_declaration_before_a_learning_rate():
    tx = gradtx.chain(gradtx.masked(silent_sgd(-2.0), "w"), gradtx.sgd(2.0**-10))
    params = {"b": ONE, "w": ONE}
    assert train(tx, params, [params] * 8)[0] == {"b": 1 - 2.0**-7, "w": 1 - 2.0**-6}


@pytest.mark.parametrize(
    ("tx", "factor"),
    [
        (gradtx.chain(gradtx.zero_nans(), gradtx.scale(1 / 1024)), 1 / 1024),
        (gradtx.chain(optax.zero_nans(), optax.scale(1 / 1024)), 1 / 1024),
        (gradtx.chain(optax.zero_nans(), gradtx.clip_by_global_norm(100)), 1),
        (gradtx.chain(optax.chain(optax.zero_nans(), optax.clip(100))), 1),
        (gradtx.chain(gradtx.zero_nans(), gradtx.scale(-1, returns="gradient")), -1),
    ],
)
def test_a_16_bit_gradient_that_is_only_adjusted_is_not_rounded_to_a_move(tx, factor):
    gradients = [g * ONE for g in (1e-4, 0.1, 1, 10)]
    assert outputs(tx, gradients, ONE) == [g * factor for g in gradients]


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.scale(-1e-3),
        gradtx.chain(gradtx.scale_by_adam(), gradtx.scale_by_schedule(lambda _: -1e-3)),
        gradtx.chain(gradtx.scale_by_adam(), gradtx.scale(1e-3), gradtx.scale(-1)),
        gradtx.chain(optax.adam(optax.constant_schedule(1e-3)), gradtx.clip(1)),
        gradtx.chain(optax.scale_by_adam(), optax.scale(-1e-3)),
    ],
)
def test_a_bare_factor_that_points_downhill_is_a_learning_rate(tx):
    assert_close(scan_train(tx, ONE, jnp.ones(500, jnp.bfloat16))[0], 0.5, rtol=0.01)


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.scale(-1),
        gradtx.scale_by_schedule(lambda _: -1e-3),
        gradtx.chain(gradtx.scale_by_adam(), gradtx.scale(1e-3)),
    ],
)
def test_a_bare_factor_that_could_be_either_is_asked(tx):
    with pytest.raises(ValueError, match="Pass it returns="):
        tx.init(ONE)


def test_a_traced_factor_keeps_what_the_known_one_declared():
    def unscaled(factor):
        return outputs(
            gradtx.set_hyperparameter(gradtx.scale(1.0), "step_size", factor), [ONE], ONE
        )

    assert jax.jit(unscaled)(2.0**-12) == [2.0**-12]


def test_a_declared_decay_shows_in_a_summary():
    tx = gradtx.chain(own_decay({"b": 0.0, "w": 0.1}), own_sgd())
    assert [row.decays for row in gradtx.summary(tx, draw(0)).rows[:2]] == [False, True]


def test_a_declared_decay_has_an_implicit_gradient():
    def end(strength):  # which is 1 / (1 + strength)
        tx = gradtx.chain(own_decay(strength), own_sgd(0.5))
        return gradtx.meta.implicit(lambda p, _: (p - 1) ** 2 / 2, tx, 0.0, steps=16).params

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(end))(1.0), (1 / 2, -1 / 4), 1e-4)


class silent_lgamma(gradtx.Rule):
    def direction(self, g, leaf):
        return jax.lax.lgamma(3 + g)


def test_a_sparse_gradient_is_lazy_or_dense_as_declared():
    class lazy(silent_lgamma):
        supports_sparse = True

    class dense(silent_lgamma):
        supports_sparse = False

    class mixing(lazy):
        def direction(self, g, leaf):
            return g - g.mean()

    rows, table = gradtx.SparseRows([1], [1.0]), np.zeros(2, np.float32)
    assert_close(outputs(lazy(), [rows], table)[0].todense(), np.log([1, 6]))
    assert_close(outputs(dense(), [rows], table)[0], np.log([2, 6]))
    with pytest.raises(ValueError, match=r"does not declare.*set supports_sparse = True"):
        outputs(silent_lgamma(), [rows], table)
    with pytest.raises(ValueError, match=r"mixes the elements.*set supports_sparse = False"):
        outputs(mixing(), [rows], table)


@pytest.mark.parametrize(
    ("traits", "complaint"),
    [({"returns": "update"}, "returns must be 'gradient'"), ({"decays": "wd"}, "decays must name")],
)
def test_a_misspelt_declaration_is_named(traits, complaint):
    with pytest.raises(ValueError, match=complaint):
        type("careless", (silent_sgd,), traits)()
