"""Momentum, with each matrix made nearly orthogonal."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gradtx.core.context import Context
from gradtx.core.leaf import Leaf
from gradtx.core.module.base import FieldError, data, static
from gradtx.core.module.fields import as_dtype, as_number, choice, decay_rate, hyper, integer
from gradtx.core.rule import Rule
from gradtx.core.storage.slots import Slot
from gradtx.core.trees.leaves import storage_dtype
from gradtx.linalg import adjoint, newton_schulz, singular_values
from gradtx.numerics import abs_sq, norm, normalize, safe_divide, safe_sqrt, widen
from gradtx.rules.matrices import MatrixAxes, as_matrix_axes
from gradtx.rules.matrix_rule import MatrixRule, StackSlot
from gradtx.typing import Hyper

STANDARD_COEFFICIENTS = 3.4445, -4.775, 2.0315
# Amsel et al., "The Polar Express", 2025. Further steps repeat the last row.
_OPTIMAL_QUINTICS = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
]
# Against rounding errors, the authors divide by 1.01 at first, and before each row but the last.
_POLAR_EXPRESS = tuple(
    (a / margin, b / margin**3, c / margin**5)
    for (a, b, c), margin in zip(_OPTIMAL_QUINTICS, [1.01**2, *[1.01] * 6, 1], strict=True)
)
_PRESETS = {
    "standard": STANDARD_COEFFICIENTS,
    "polar_express": _POLAR_EXPRESS,
    # Ahn et al., "Dion", 2025.
    "dion": [
        (4.0848, -6.8946, 2.927),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}


def _as_coefficients(value: Any) -> Any:
    value = _PRESETS.get(value) if isinstance(value, str) else value
    if np.shape(value)[-1:] != (3,) or np.ndim(value) > 2:
        raise ValueError(
            f"must be three numbers, a row of three a step, or one of {list(_PRESETS)}."
        )
    return tuple(map(_as_coefficients if np.ndim(value) == 2 else as_number, value))


def as_muon_axes(value: Any) -> MatrixAxes:
    """Muon scales a step by the ratio of outputs to inputs, so it must know which are which."""
    return as_matrix_axes(value, "oriented")


class scale_by_muon(MatrixRule):
    """Muon's direction: the momentum, with its singular values brought close to 1.

        X ← (a + b·X·Xᵀ + c·(X·Xᵀ)²)·X,   `ns_steps` times, from the normalized momentum

    Every leaf must be a matrix, or a stack of them.

    Args:
        beta: The decay rate of the momentum.
        eps: A momentum whose norm is below about this gives a shorter step.

    References:
        Jordan et al., 2024, https://kellerjordan.github.io/posts/muon/
    """

    ns_coeffs: Any = data(STANDARD_COEFFICIENTS, convert=_as_coefficients)
    ns_steps: int = integer(5)
    beta: Hyper = decay_rate(0.95)
    eps: Hyper = hyper(1e-8, at_least=0)
    mu_dtype: DTypeLike | None = static(None, convert=as_dtype)
    _: KW_ONLY
    nesterov: bool = static(True)
    adaptive: bool = static(False)
    preconditioning: str = choice("frobenius", "spectral", "aol", "schatten")
    weight_dimension_numbers: Any = static(None, convert=as_muon_axes)
    ns_dtype: DTypeLike | None = static(None, convert=as_dtype)

    def __post_init__(self) -> None:
        fits_any_length = isinstance(self.ns_coeffs, str) and self.ns_coeffs == "polar_express"
        super().__post_init__()
        if fits_any_length:
            rows = self.ns_coeffs + self.ns_coeffs[-1:] * self.ns_steps
            vars(self)["ns_coeffs"] = rows[: self.ns_steps]
        if isinstance(self.ns_coeffs[0], tuple) and len(self.ns_coeffs) > self.ns_steps:
            raise FieldError(self.name, "ns_coeffs", "must have no more rows than ns_steps.")

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype)}

    def init_state(self, ctx: Context) -> Any:
        for i in sorted(ctx.plan.leaves):
            if (
                not ctx.plan.labels["weight_dimension_numbers"][i]
                and ctx.plan.layout.leaves[i].size
            ):
                raise ctx.plan.error(
                    f"{ctx.plan.layout.describe(i)} does not count as a matrix. Give its "
                    "weight_dimension_numbers, or use muon, which hands such leaves to Adam."
                )
        return super().init_state(ctx)

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        mu = self.beta.average(leaf.mu, g)
        return {"mu": mu, "momentum" if self.weight_dimension_numbers else "result": mu}

    def ahead(self, mu: Array, g: Array) -> Array:
        return self.beta.look_ahead(mu, g) if self.nesterov else self.beta.debias(mu)

    def operands(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        ahead = self.ahead(leaf.momentum, g)
        # Only bfloat16 has the range for a momentum that is not normalized yet.
        is_halved = self.ns_dtype == jnp.bfloat16 and not jnp.iscomplexobj(g)
        return {"g": ahead.astype(jnp.bfloat16) if is_halved else ahead}

    def precondition(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        result = self.orthogonalized(g)
        if self.adaptive:
            result = result.astype(g.dtype)
            result *= (g.conj() * result).real.sum((-2, -1), keepdims=True).astype(g.dtype)
        return {"result": result}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return leaf.result

    def orthogonalized(self, x: Array) -> Array:
        rows = jnp.asarray(self.ns_coeffs, x.dtype)
        rows = rows if rows.ndim == 2 else jnp.broadcast_to(rows, (self.ns_steps, 3))
        # In units of the largest element, no square or fourth power overflows or underflows.
        unit = lax.stop_gradient(jnp.maximum(abs(x).max((-2, -1), keepdims=True), self.eps))
        unit = jnp.where(unit == 0, 1, unit)
        bound = self.spectral_bound(x / unit.astype(x.dtype), self.eps / unit)
        x = x * safe_divide(1, bound * unit).astype(x.dtype)
        return newton_schulz(x.astype(storage_dtype(x.dtype, self.ns_dtype)), rows)

    def spectral_bound(self, x: Array, eps: Array) -> Array:
        if self.preconditioning == "frobenius":
            return norm(x, (-2, -1), keepdims=True) + eps
        if x.shape[-2] > x.shape[-1]:
            return self.spectral_bound(x.mT, eps).mT
        if self.preconditioning == "spectral":
            return singular_values(x)[..., :1, None] + eps
        gram = x @ adjoint(x)
        by_row = self.preconditioning == "aol"
        bound = abs(gram).sum(-1, keepdims=True) if by_row else norm(gram, (-2, -1), keepdims=True)
        return jnp.maximum(safe_sqrt(bound), eps)


class scale_by_normuon(scale_by_muon):
    """NorMuon's direction: Muon's, with each output neuron's share made equal over time.

        v ← b2·v + (1 − b2)·(the mean of O² over each neuron's inputs)
        output = O/√v, scaled to the norm of O

    O is the orthogonalized momentum. Every leaf must be a matrix, or a stack of them.

    Args:
        beta: The decay rate of the momentum.
        eps: A momentum whose norm is below about this gives a shorter step.
        b2: The decay rate of v.

    References:
        Li et al., 2025, https://arxiv.org/abs/2510.05491
    """

    _: KW_ONLY
    b2: Hyper = decay_rate(0.95)

    def slots(self) -> dict[str, Slot]:
        def neurons(p: Array) -> Any:
            return self.split(p)[:, :1] if self.weight_dimension_numbers else None

        return super().slots() | {"nu": StackSlot(real=True, like=neurons)}

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        return leaf.slots | super().accumulate(g, leaf)

    def ahead(self, mu: Array, g: Array) -> Array:
        return self.beta.average(mu, g) if self.nesterov else mu

    def precondition(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        result = super().precondition(g, leaf)["result"]
        wide = widen(result)
        nu = self.b2.average(leaf.nu, abs_sq(wide).mean(-2, keepdims=True))
        evened = normalize(wide, nu, jnp.asarray(1e-10, nu.dtype))
        ratio = safe_divide(*(norm(x, (-2, -1), keepdims=True) for x in (wide, evened)))
        return {"nu": nu, "result": (ratio * evened).astype(result.dtype)}


class scale_by_shape(Rule):
    """g·√max(1, outputs/inputs), or g·consistent_rms·√max(inputs, outputs) (Liu et al., 2025)."""

    weight_dimension_numbers: Any = static(None, convert=as_muon_axes)
    consistent_rms: Hyper = hyper(None, at_least=0)

    returns = "gradient"
    supports_sparse = False

    def direction(self, g: Array, leaf: Leaf) -> Array:
        _, inputs, outputs = self.weight_dimension_numbers.sizes(g.shape)
        if self.consistent_rms is None:
            return max(1, outputs / inputs) ** 0.5 * g
        return self.consistent_rms * max(inputs, outputs) ** 0.5 * g
