"""The inner problem that all methods share: from a user's arguments to a step on arrays."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.backend.shards import varying_along
from gradtx.core.plan import make_plan
from gradtx.core.trees.layout import Layout
from gradtx.meta.inner import InnerOptimizer
from gradtx.meta.inputs import as_loss, count_steps, first_batch, is_trainable, strongly_typed
from gradtx.meta.modules import Model
from gradtx.meta.step import Arrays
from gradtx.meta.traced import Traced, on_mesh, trace
from gradtx.meta.training_step import Carry, Evaluation, Report, TrainingStep, blank_evaluation
from gradtx.numerics import round_to, straight_through, widen
from gradtx.pytrees import PyTree, flatten
from gradtx.rules.scaling import conjugate

_MUTATED = (
    "loss_fn changed the params in place, and that change would be lost. Only the values of NNX "
    "variables other than Params may change so. Pass anything else as model_state."
)


class Unrolled(NamedTuple):
    """The end of a training run.

    Args:
        params: The trained params.
        state: The optimizer's state.
        losses: Each step's loss, before its update.
        aux: With `has_aux`, what the loss returned besides, stacked along the steps.
        model_state: The last value of the model's own state.
    """

    params: PyTree
    state: Any
    """The optimizer's state."""
    losses: Array
    """The loss at each step, before its update."""
    aux: PyTree
    """The steps' auxiliary outputs, stacked, or `None`."""
    model_state: PyTree


@dataclasses.dataclass
class Problem:
    """The arguments of `unroll`, checked and flattened. `name` heads error messages."""

    name: str
    loss_fn: Callable[..., Any]
    tx: Any
    params: PyTree
    batches: PyTree = None
    steps: Any = None
    state: Any = None
    key: Array | None = None
    has_aux: bool = False
    model_state: PyTree = None
    grad_fn: Callable[..., PyTree] | None = None
    hyper: PyTree = None

    def __post_init__(self) -> None:
        self.steps = count_steps(self.name, self.batches, self.steps)
        self.data = [jnp.asarray(x) for x in jax.tree.leaves(self.batches)]
        self.batch = first_batch(self.data)

        self._model = Model(self.params)
        given, floats = self._model.layout, self._model.floats
        # The optimizer never sees a module's settings.
        settings = [i for i, x in enumerate(given.leaves) if is_trainable(x) and i not in floats]
        self.layout = Layout(given.replace(floats | dict.fromkeys(settings)))
        # The NNX variables that the loss changes, which follow model_state in the carry.
        self._carried: list[int] = []
        self._changed: set[int] = set()
        self.tx = jax.tree.map(on_mesh, self.tx)
        optimizer = InnerOptimizer(self.tx, self.name)
        self.plan = make_plan(optimizer.tx, self.layout, floats)
        # Frozen leaves stay out of the loop, where each checkpoint would hold a copy of them.
        self.moving = sorted(self.plan.leaves)
        conjugates = [plan for plan in self.plan.walk() if isinstance(plan.tx, conjugate)]
        self._conjugated = {i for plan in conjugates for i in plan.outer_leaves}
        self._is_new = self.state is None
        self.state = optimizer.start(self.layout.tree, self.state)
        self._steps_before = 0 if self._is_new else optimizer.count(self.state)

        state, model_state = (
            [strongly_typed(x) for x in jax.tree.leaves(t)] for t in (self.state, self.model_state)
        )
        # The loop holds 16-bit params as float32, since their derivatives add up small terms.
        params = [widen(floats[i]) for i in self.moving]
        self.start, self.step = self._settled(
            Carry(params, state, model_state, jnp.zeros((), "int32"))
        )

    def in_own_types(self, moving: Arrays) -> Arrays:
        """The leaves that move, or their gradients, in the types that the params came in."""
        return [
            x.astype(self.layout.leaves[i].dtype) for i, x in zip(self.moving, moving, strict=True)
        ]

    def all_params(self, carry: Carry) -> PyTree:
        carried = dict(zip(self._carried, self._split(carry.model_state)[1], strict=True))
        moving = dict(zip(self.moving, self.in_own_types(carry.params), strict=True))
        return self._model.replace(carried | moving)

    def _split(self, model_state: Arrays) -> tuple[PyTree, Arrays]:
        count = len(model_state) - len(self._carried)
        return _shaped_like(self.model_state, model_state[:count]), model_state[count:]

    def start_with(self, tx: Any) -> Carry:
        """The start with another optimizer's first state, which may hold its hyperparameters."""
        if not self._is_new:
            return self.start
        state = jax.tree.leaves(InnerOptimizer(tx, self.name).start(self.layout.tree, None))
        pairs = zip(state, map(jax.typeof, self.start.state), strict=True)
        return self.start._replace(
            state=[_widened(strongly_typed(x), kind, self._axes) for x, kind in pairs]
        )

    def per_device(self, x: Array) -> Array:
        """x, free to differ between the devices of a `shard_map` that have runs of their own."""
        return _widened(strongly_typed(x), jax.typeof(x), self._axes)

    def batch_tree(self, batch: Arrays) -> PyTree:
        return _shaped_like(self.batches, batch)

    def result(self, carry: Carry, reports: Report) -> Unrolled:
        return Unrolled(
            self.all_params(carry),
            _shaped_like(self.state, carry.state),
            reports.loss,
            self._aux_shape.unflatten(reports.aux),
            self._split(carry.model_state)[0],
        )

    def step_with(self, tx: Any, hyper: PyTree = None) -> TrainingStep:
        """The step of another optimizer that the state fits, and of another `hyper`."""
        if hyper is None:
            return self._traced(self.step.function, tx, self.start)
        other = copy.copy(self)
        other.hyper = hyper
        return other._traced(trace(other._loss, self.start, self.batch), tx, self.start)

    def _update(self, tx: Any, carry: Carry, evaluation: Evaluation, batch: Arrays) -> Carry:
        def at(params: PyTree) -> Carry:
            leaves = Layout(params).leaves
            return carry._replace(params=[widen(leaves[i]) for i in self.moving])

        def loss_of(params: PyTree) -> Array:
            return self._loss(at(params), batch)[0]

        def tree_of(grads: Arrays, uphill: bool = True) -> PyTree:
            """`jax.grad` gives the conjugate of the way uphill, which `update` takes."""
            paired = zip(self.moving, self.in_own_types(grads), strict=True)
            turned = {i: g.conj() if uphill and i not in self._conjugated else g for i, g in paired}
            return self.layout.build(turned)

        def grad_of(params: PyTree, _: int) -> PyTree:
            if self.grad_fn is not None:
                return tree_of(self._gradient(at(params), batch))
            gradient = jax.grad(lambda moving: self._loss(carry._replace(params=moving), batch)[0])
            return tree_of(gradient(at(params).params))

        offered = {"value": evaluation.loss, "grad": tree_of(evaluation.grads, uphill=False)}
        offered |= {"value_fn": loss_of, "obj_fn": loss_of, "grad_fn": grad_of}
        before = dict(zip(self.moving, self.in_own_types(carry.params), strict=True))
        params, state = self.layout.replace(before), _shaped_like(self.state, carry.state)
        optimizer = InnerOptimizer(tx, self.name)
        params, state, updates = optimizer.step(tree_of(evaluation.grads), state, params, offered)
        after, moves = Layout(params).leaves, self.layout.view(updates, "")
        moved = [
            _moved(x, after[i], moves[i]) for i, x in zip(self.moving, carry.params, strict=True)
        ]
        state = _no_narrower(carry.state, jax.tree.leaves(state))
        return Carry(moved, state, evaluation.model_state, carry.index + 1)

    def _call(self, keyword: str, carry: Carry, batch: Arrays) -> tuple[Any, Arrays]:
        """What `loss_fn` or `grad_fn` returns, and the NNX variables after it."""
        arguments = {"params": self.all_params(carry), "batch": self.batch_tree(batch)}
        if self.model_state is not None:
            arguments["model_state"] = self._split(carry.model_state)[0]
        if self.key is not None:
            arguments["key"] = jax.random.fold_in(self.key, self._steps_before + carry.index)
        if self.hyper is not None:
            arguments["hyper"] = self.hyper
        before = Layout(arguments["params"]).leaves
        try:
            returned = getattr(self, keyword)(*arguments.values())
        except (TypeError, ValueError) as error:
            shapes = jax.tree.map(lambda x: jax.typeof(x).str_short(), arguments["batch"])
            call = f"{keyword}({', '.join(arguments)})"
            error.add_note(f"{self.name} calls {call}, where one step's batch is {shapes}.")
            raise
        after = Layout(arguments["params"]).leaves
        if keyword == "loss_fn":
            changed = {i for i, (a, b) in enumerate(zip(before, after, strict=False)) if a is not b}
            if len(before) != len(after) or changed - self._model.statistics:
                raise ValueError(f"{self.name}: {_MUTATED}")
            self._changed |= changed
        return returned, [after[i] for i in self._carried]

    def _loss(self, carry: Carry, batch: Arrays) -> tuple[Array, tuple[Arrays, Arrays]]:
        returned, carried = self._call("loss_fn", carry, batch)
        loss, model_state, aux = self._unpacked(returned)
        aux, self._aux_shape = flatten(aux)
        model_state = _no_narrower(carry.model_state, [*jax.tree.leaves(model_state), *carried])
        return loss, (model_state, [strongly_typed(x) for x in aux])

    def _gradient(self, carry: Carry, batch: Arrays) -> Arrays:
        what = f"{self.name}: grad_fn's result"
        returned, _ = self._call("grad_fn", carry, batch)
        trained = Layout(self.layout.build({i: self.layout.leaves[i] for i in self.moving}))
        grads = trained.view(returned, what)
        if missing := [i for i in self.moving if grads[i] is None]:
            raise ValueError(f"{what} lacks {self.layout.describe(missing[0])}.")
        return [widen(strongly_typed(grads[i])) for i in self.moving]

    def _unpacked(self, returned: Any) -> tuple[Array, PyTree, PyTree]:
        what = f"{self.name}: loss_fn"
        names = ["loss"] + ["model_state"] * (self.model_state is not None) + ["aux"] * self.has_aux
        if len(names) == 1:
            return as_loss(returned, what, " For (loss, aux), pass has_aux=True."), None, None
        if not isinstance(returned, tuple | list) or len(returned) != len(names):
            raise TypeError(f"{what} must return ({', '.join(names)}).")
        parts = dict(zip(names, returned, strict=True))
        before, after = (
            jax.tree.map(jnp.shape, tree) for tree in (self.model_state, parts.get("model_state"))
        )
        if flatten(before) != flatten(after):
            raise ValueError(f"{what} changed model_state's shapes from {before} to {after}.")
        return as_loss(parts["loss"], what), parts.get("model_state"), parts.get("aux")

    def _settled(self, carry: Carry) -> tuple[Carry, TrainingStep]:
        """The start in the types that the steps return, and a step that is traced for those."""
        loss = trace(self._loss, carry, self.batch)
        if found := sorted(self._changed.difference(self._carried)):
            self._carried += found
            values = [strongly_typed(self._model.layout.leaves[i]) for i in found]
            return self._settled(carry._replace(model_state=carry.model_state + values))
        step = self._traced(loss, self.tx, carry)
        # Without `pmean`, each device of a `shard_map` trains its own copy of the params.
        self._axes = axes = loss.result_types[0].manual_axis_type.varying
        kinds = step.optimizer.result_types._replace(model_state=loss.result_types[1][0])
        widened = jax.tree.map(lambda x, kind: _widened(x, kind, axes), carry, kinds)
        if jax.tree.map(jax.typeof, widened) == jax.tree.map(jax.typeof, carry):
            return carry, step
        return self._settled(widened)

    def _traced(self, loss: Traced, tx: Any, carry: Carry) -> TrainingStep:
        gradient = trace(self._gradient, carry, self.batch) if self.grad_fn else None
        evaluation = blank_evaluation(loss, gradient, carry)
        update = trace(lambda *args: self._update(tx, *args), carry, evaluation, self.batch)
        optimizer = InnerOptimizer(tx, self.name)
        return TrainingStep(loss, gradient, update, optimizer.takes("value"), optimizer.skips_nans)


def _moved(held: Array, new: Array, update: Array | None) -> Array:
    """A parameter's new value as the loop holds it, with derivatives in that precision."""
    if new.dtype == held.dtype:
        return new
    exact = round_to(widen(new), new.dtype)
    return straight_through(exact, held if update is None else held + widen(update))


def _shaped_like(tree: PyTree, leaves: Arrays) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _no_narrower(old: Arrays, new: Arrays) -> Arrays:
    """The new leaves, in types no narrower than those of the old ones."""
    return [_promoted(strongly_typed(b), a.dtype) for a, b in zip(old, new, strict=True)]


def _promoted(x: Array, dtype: Any) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        return x if x.dtype == dtype else x.astype(jnp.promote_types(x.dtype, dtype))


def _widened(x: Array, kind: Any, axes: frozenset[str]) -> Array:
    """x, in a type that holds `kind` too, and that may vary along these manual axes."""
    return varying_along(_promoted(x, kind.dtype), axes | kind.manual_axis_type.varying)
