"""A user's function is never answered from a cache, and never causes a compilation."""

import gc
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from tests.support import assert_close, outputs

PARAMS = {"a": jnp.ones(()), "b": jnp.ones(())}


class Settings:
    """Its bound methods stay equal to each other while their answers change."""

    on = True

    def labels(self, params):
        return {"a": self.on, "b": False}

    def predicate(self, step):
        return jnp.asarray(self.on)

    def function(self, updates, params):
        return jax.tree.map(lambda g: self.on * g, updates)

    def update(self, updates, state, params=None):
        return self.function(updates, params), state

    def skip(self, grads, step, params):
        return jnp.asarray(not self.on), None

    def decay(self, count, exponent):
        return 0.0 if self.on else -jnp.inf


ZERO, SAME = gradtx.set_to_zero(), gradtx.identity()
USES = {
    "labels": lambda s: gradtx.partition({True: SAME, False: ZERO}, s.labels),
    "labels in flatten": lambda s: gradtx.flatten(gradtx.masked(ZERO, lambda _: not s.on)),
    "predicate": lambda s: gradtx.conditionally_mask(SAME, s.predicate),
    "stateless": lambda s: gradtx.stateless(s.function),
    "pair": lambda s: gradtx.chain((optax.identity().init, s.update)),
    "skip": lambda s: gradtx.MultiSteps(SAME, 1, should_skip_update_fn=s.skip),
    "a rule's field": lambda s: gradtx.scale_by_factored_rms(decay_rate_fn=s.decay),
}


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("rebuild", [False, True])
@pytest.mark.parametrize("use", USES)
def test_a_function_gives_its_present_answer(use, rebuild, jit):
    settings, passed = Settings(), []
    tx = USES[use](settings)
    for settings.on in (True, False):
        tx = USES[use](settings) if rebuild else tx

        def first_update(tx=tx):
            return tx.update(PARAMS, tx.init(PARAMS), PARAMS)[0]["a"]

        passed.append(bool(abs((jax.jit(first_update) if jit else first_update)() - 1) < 1e-6))
    assert passed == [True, False]


def test_jitting_a_method_again_compiles_nothing(compilations):
    tx = gradtx.adamw(0.1)
    for _ in range(2):
        compilations.clear()
        jax.jit(tx.update)(PARAMS, jax.jit(tx.init)(PARAMS), PARAMS)
    assert not compilations


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "build",
    [
        lambda keep: gradtx.adamw(0.1, mask=lambda _: {"a": bool(keep), "b": False}),
        lambda keep: gradtx.conditionally_transform(gradtx.adam(0.1), lambda n: keep and n < 1),
        lambda keep: gradtx.chain(gradtx.stateless(lambda g, _: keep and g), optax.adam(0.1)),
    ],
    ids=["mask", "predicate", "stateless and optax"],
)
def test_an_optimizer_that_is_rebuilt_compiles_once_and_is_not_kept(build, compilations):
    for _ in range(2):
        compilations.clear()
        settings = Settings()
        outputs(build(settings), [PARAMS] * 2, PARAMS)
        reference = weakref.ref(settings)
        del settings
    gc.collect()
    assert not compilations
    assert reference() is None


def test_a_restart_also_restarts_a_schedule_function_that_has_its_own_count():
    inner = gradtx.apply_if_finite(gradtx.sgd(lambda n: 1 / (1 + n)), 3)
    tx = gradtx.lookahead(inner, 2, 1.0, reset_state=True)
    assert_close(outputs(tx, [1.0] * 4, 0.0), [-1.0, -0.5, -1.0, -0.5])
