"""Finds every public transformation, and builds it from the names of its required arguments."""

import inspect

import jax
import jax.numpy as jnp
import pytest

import gradtx

NOT_TRANSFORMATIONS = {
    *("apply_updates", "by_path", "global_norm", "to_optax"),
    *("get_hyperparameter", "hyperparameters", "set_hyperparameter"),
    *("skip_large_updates", "skip_not_finite", "learning_rate_adaption"),
    *("data", "decay_rate", "hyper", "number", "static"),
    *("Decay", "Leaf", "Rule", "Slot", "State", "GradientTransformation"),
    *("GradientTransformationExtraArgs", "Hyper", "OptState", "Params", "ScalarOrSchedule"),
    "Updates",
}


def matrices(params):
    return jax.tree.map(lambda p: jnp.ndim(p) == 2, params)


ARGUMENTS = {
    "learning_rate": 0.1,
    "lr": 0.1,
    "decay": 0.8,
    "step_size": -0.1,
    "step_size_fn": gradtx.linear_schedule(-0.2, -0.1, 7.5, 0.25),
    "max_delta": 0.7,
    "max_norm": 0.7,
    "inner": gradtx.adam(0.1),
    "opt": gradtx.adam(0.1),
    "direction": gradtx.scale_by_adam(),
    "every_k_schedule": 2,
    "max_consecutive_errors": 2,
    "mask": matrices,
    "transforms": {True: gradtx.adam(0.1), False: gradtx.sgd(0.1, 0.5)},
    "param_labels": matrices,
}

# Where the required arguments alone would build something trivial or invalid.
SPECIAL = {
    "chain": lambda f: f(gradtx.clip_by_global_norm(0.7), gradtx.adamw(0.1, weight_decay=0.2)),
    "named_chain": lambda f: f(("a", gradtx.trace(0.5)), ("b", gradtx.sgd(0.1, 0.5))),
    "masked": lambda f: f(gradtx.scale_by_adam(), matrices),
    "add_decayed_weights": lambda f: f(0.2),
    "scale_by_learning_rate": lambda f: f(0.1),
    "adadelta": lambda f: f(1.0, weight_decay=0.2),
}

# Options that take other code paths.
OPTIONS = {
    "sgd": [{"momentum": 0.8, "nesterov": True}],
    "adam": [{"nesterov": True}],
    "rmsprop": [{"centered": True, "momentum": 0.5, "bias_correction": True, "eps": 1e-2}],
    "adapt_learning_rate": [{"per_leaf": True, "lr_alpha": 0.2}],
    "torch.sgd": [{"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}],
    "torch.rmsprop": [{"centered": True, "momentum": 0.5, "alpha": 0.8}],
    "libtorch.adam": [{"amsgrad": True, "weight_decay": 0.1}],
}


def public_factories():
    found = {name: getattr(gradtx, name) for name in gradtx.__all__}
    for system in gradtx.dialects.__all__:
        module = getattr(gradtx.dialects, system)
        for name in module.__all__:
            if getattr(module, name) not in found.values():
                found[f"{system}.{name}"] = getattr(module, name)
    return {
        name: factory
        for name, factory in found.items()
        if callable(factory)
        and name.split(".")[-1] not in NOT_TRANSFORMATIONS
        and name not in gradtx.schedules.__all__
    }


def required_arguments(factory):
    parameters = inspect.signature(factory).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return {p.name: ARGUMENTS[p.name] for p in required}


def _build_all():
    for name, factory in public_factories().items():
        arguments = required_arguments(factory)
        yield name, SPECIAL[name](factory) if name in SPECIAL else factory(**arguments)
        for options in OPTIONS.get(name, ()):
            yield f"{name}({','.join(options)})", factory(**arguments, **options)


TRANSFORMATIONS = dict(_build_all())

every_transformation = pytest.mark.parametrize(
    "tx", TRANSFORMATIONS.values(), ids=list(TRANSFORMATIONS)
)
