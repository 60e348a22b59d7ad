"""Runs gradtx on the problem, and compares it with an oracle."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from tests.authors import problem
from tests.authors.problem import START, STEPS, WARM_UP
from tests.support import assert_close, reference_cases

RECORDED = reference_cases("authors")
# Each example's gradient is the batch's times one of these.
EXAMPLES = np.array([0.0, 0.1, 1.0, -0.3])


def table(values):
    """The schedule that has these values."""
    return jax.tree_util.Partial(functools.partial(jnp.take, mode="clip"), np.asarray(values))


def warmed(peak, factors=WARM_UP):
    return table(peak * factors)


def as_vector(tree):
    return jnp.concatenate([tree["b"], tree["w"].ravel()])


@dataclasses.dataclass
class Case:
    """`oracle` names a recorded run, or is a function that yields the point after each step."""

    build: Callable
    oracle: str | Callable
    shape: tuple = problem.MATRIX
    steady: bool = False
    """Whether the loss is `problem.wells`."""
    values: np.ndarray | None = None
    """What `update` is told that the losses are."""
    read: Callable = lambda state, params: params

    def expected(self):
        """The distance from the start, by the number of steps made."""
        if isinstance(self.oracle, str):
            return {int(t): np.array(move) for t, move in RECORDED[self.oracle].items()}
        return {t: x - START for t, x in enumerate(self.oracle(), 1)}

    def check(self):
        expected, moves = self.expected(), np.asarray(jax.jit(self.run)()) - START
        assert np.abs(expected[max(expected)]).max() > 1e-5, "the oracle stood still"
        assert_close({t: moves[t - 1] for t in expected}, expected, rtol=1e-6, atol=1e-12)

    def run(self):
        tx = self.build()
        links = list(tx.walk())
        wanted = {name for link in links for name in link.extra_args}
        wanted |= {"grad_fn" for link in links if getattr(link, "opaque_mode", False)}

        def step(carry, batch):
            (params, state), (curvature, target, told) = carry, batch

            def loss(params):
                x = as_vector(params)
                return problem.wells(x) if self.steady else problem.loss(x, curvature, target)

            value, grads = jax.value_and_grad(loss)(params)
            extra = {"value": value if self.values is None else told, "grad": grads}
            extra |= {"value_fn": loss, "obj_fn": loss, "grad_fn": lambda p, _: jax.grad(loss)(p)}
            if any(link.per_example for link in links):
                grads = jax.tree.map(lambda g: jnp.tensordot(EXAMPLES, g, 0), grads)
            updates, state = tx.update(grads, state, params, **{k: extra[k] for k in wanted})
            params = gradtx.apply_updates(params, updates)
            return (params, state), as_vector(self.read(state, params))

        params = problem.as_tree(jnp.asarray(START), self.shape)
        told = np.zeros(STEPS) if self.values is None else self.values
        batches = problem.CURVATURES, problem.TARGETS, told
        return jax.lax.scan(step, (params, tx.init(params)), batches)[1]
