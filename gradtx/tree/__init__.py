"""Arithmetic and reductions on pytrees, under the names of `optax.tree`."""

from typing import TYPE_CHECKING

from gradtx.optax_names import explain_absent_names
from gradtx.tree.arithmetic import (
    add,
    add_scale,
    allclose,
    bias_correction,
    cast,
    cast_like,
    clip,
    conj,
    div,
    full_like,
    incremental_update,
    max,
    min,
    mul,
    norm,
    ones_like,
    periodic_update,
    random_like,
    real,
    scale,
    size,
    split_key_like,
    sub,
    sum,
    update_infinity_moment,
    update_moment,
    update_moment_per_elem_norm,
    where,
    zeros_like,
)
from gradtx.tree.norms import ScaledNorm as ScaledNorm
from gradtx.tree.norms import all_finite, global_norm
from gradtx.tree.norms import scaled_norm as scaled_norm
from gradtx.tree.reductions import vdot
from gradtx.tree.search import get
from gradtx.tree.types import PyTree as PyTree
from gradtx.tree.types import flatten as flatten

if not TYPE_CHECKING:
    __getattr__ = explain_absent_names(__name__)

__all__ = [
    "add",
    "add_scale",
    "all_finite",
    "allclose",
    "bias_correction",
    "cast",
    "cast_like",
    "clip",
    "conj",
    "div",
    "full_like",
    "get",
    "global_norm",
    "incremental_update",
    "max",
    "min",
    "mul",
    "norm",
    "ones_like",
    "periodic_update",
    "random_like",
    "real",
    "scale",
    "size",
    "split_key_like",
    "sub",
    "sum",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "vdot",
    "where",
    "zeros_like",
]
