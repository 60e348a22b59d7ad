"""What stands in for each of optax's names that gradtx does not have."""

import fnmatch
from collections.abc import Callable
from typing import NoReturn

_INSTEAD = {
    "inject_hyperparams inject_stateful_hyperparams StatefulSchedule WrappedSchedule": (
        "Write adam(rate) for inject_hyperparams(adam)(rate). gradtx.get_hyperparameter reads a "
        "value, and gradtx.set_hyperparameter replaces one."
    ),
    "*State ApplyEvery ZoomLinesearchInfo init_empty_state": (
        "Every state is a gradtx.State, whose entries are attributes such as state.mu."
    ),
    "MaskedNode": "A state has None in the place of a masked leaf.",
    "ArrayTree MaskOrFn ConditionFn ShouldSkipUpdateFunction Transform*Fn": (
        "It is only an annotation. Use Any or Callable."
    ),
    "contrib transforms": "Drop it from the name, as in gradtx.muon or gradtx.chain.",
    "acprop cocob dog dowg momo momo_adam simplified_ademamix scale_by_acprop scale_by_cocob "
    "scale_by_simplified_ademamix": "It is not ported. Put optax's in a gradtx.chain.",
    "tree_utils": "Use gradtx.tree, without the prefix: tree_add is gradtx.tree.add.",
    "bias_correction update_moment update_moment_per_elem_norm update_infinity_moment": (
        "Use gradtx.tree.{name}."
    ),
    "tree_map_params map_params": "Keep optax's, which works on gradtx's states.",
    "get_all_with_path": "Use jax.tree.leaves_with_path(state.links).",
    "set": "Use state._replace(links=...), or for a hyperparameter gradtx.set_hyperparameter.",
    "batch_shape": "Use jax.tree.map with jnp.broadcast_to.",
    "dtype": "Use jnp.result_type(*jax.tree.leaves(tree)).",
    "unwrap_random_key_data": "It is not needed, since states hold raw keys.",
    "safe_norm": "Use gradtx.numerics.norm.",
    "safe_root_mean_squares": "Use gradtx.numerics.root_mean_square.",
    "safe_increment safe_int32_increment": "Use gradtx.numerics.increment.",
    "unitwise_norm unitwise_clip": "Use gradtx.adaptive_grad_clip, or gradtx.numerics.norm.",
    "microbatch microbatching": "Keep optax's, or accumulate over calls with gradtx.MultiSteps.",
    "losses *_loss *_loss_with_forward_probs *cross_entropy* *kl_divergence cosine_distance "
    "cosine_similarity log_cosh ntxent smooth_labels squared_error": (
        "gradtx has no losses. Keep optax's."
    ),
    "assignment perturbations second_order experimental nnls power_iteration "
    "matrix_inverse_pth_root multi_normal scale_gradient": (
        "It is no optimizer. Keep optax's, which works beside gradtx."
    ),
}
"""Advice, under the patterns that it is for. docs/from-optax.md has the same table."""


def explain_absent_names(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module that stands in for one of optax's."""

    def refuse(name: str) -> NoReturn:
        message = f"module {module!r} has no attribute {name!r}"
        for patterns, advice in _INSTEAD.items():
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
                raise AttributeError(f"{message}. {advice.format(name=name)}")
        raise AttributeError(message)

    return refuse
