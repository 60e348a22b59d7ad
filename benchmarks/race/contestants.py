"""The optimizers, each as a function of the four numbers that are tuned."""

import gradtx


def muon(rate, b1, b2, decay):
    options = {"consistent_rms": 0.2, "adam_b2": b2}
    return gradtx.muon(rate, beta=b1, weight_decay=decay, **options)


def cautious_normuon(rate, b1, b2, decay):
    return gradtx.cautious_weight_decay(gradtx.normuon(rate, b1, b2, weight_decay=decay))


def _of(optimizer, **options):
    return lambda rate, b1, b2, decay: optimizer(rate, b1, b2, weight_decay=decay, **options)


CONTESTANTS = {
    "AdamW": _of(gradtx.adamw, mask="kernel"),
    "Muon": muon,
    "NorMuon": _of(gradtx.normuon, ns_coeffs="standard"),
    "NorMuon, Polar Express, cautious decay": cautious_normuon,
    "SOAP": _of(gradtx.soap, mask="kernel"),
    "SOAP, refreshed at every step": _of(gradtx.soap, mask="kernel", update_every=1),
    "KL-SOAP": _of(gradtx.soap, mask="kernel", kl=True),
    "PSGD Kron": _of(gradtx.psgd_kron, mask="kernel"),
}
