"""The optimizers, each as a function of the four numbers that are tuned."""

import jax.numpy as jnp

import gradtx
from gradtx.linalg import adjoint, exact_matmul
from gradtx.rules.shampoo import scale_by_soap


class scale_by_kl_soap(scale_by_soap):
    """SOAP with each side's statistic whitened by the other's (Lin et al., 2025)."""

    def statistics(self, g, leaf):
        def whitened(x, other, basis):
            values = (basis * exact_matmul(other, basis)).sum(-2, keepdims=True)
            rotated = exact_matmul(x, basis)
            # The first statistics are those of plain SOAP.
            values = jnp.where(leaf.step == 1, 1, values + 1e-6 * values.sum(-1, keepdims=True))
            return exact_matmul(rotated / (values + 1e-30), adjoint(rotated)) / x.shape[-1]

        left = whitened(g, leaf.right, leaf.right_basis)
        return left, whitened(adjoint(g), leaf.left, leaf.left_basis)


def muon(rate, b1, b2, decay):
    options = {"consistent_rms": 0.2, "adam_b2": b2}
    return gradtx.muon(rate, beta=b1, weight_decay=decay, **options)


def cautious_normuon(rate, b1, b2, decay):
    tx = gradtx.normuon(rate, b1, b2, weight_decay=decay, ns_coeffs="polar_express")
    return gradtx.cautious_weight_decay(tx)


def kl_soap(rate, b1, b2, decay):
    decayed = gradtx.add_decayed_weights(decay, "kernel")
    return gradtx.chain(scale_by_kl_soap(b1, b2), decayed, gradtx.scale_by_learning_rate(rate))


def _of(optimizer, **options):
    return lambda rate, b1, b2, decay: optimizer(rate, b1, b2, weight_decay=decay, **options)


CONTESTANTS = {
    "AdamW": _of(gradtx.adamw, mask="kernel"),
    "Muon": muon,
    "NorMuon": _of(gradtx.normuon),
    "NorMuon, Polar Express, cautious decay": cautious_normuon,
    "SOAP": _of(gradtx.soap, mask="kernel"),
    "KL-SOAP": kl_soap,
    "PSGD Kron": _of(gradtx.psgd_kron, mask="kernel"),
}
