"""Each optimizer beside its oracle. A case's name starts with the public name that it checks.

Where gradtx keeps a convention of optax's, a comment says how the arguments make up for it.
"""

import numpy as np

import gradtx
from tests.authors import papers, searches
from tests.authors.papers import AdamDirection, Momentum
from tests.authors.problem import EARLY_WARM_UP, START, STEPS, WARM_UP, wells_gradient
from tests.authors.runs import EXAMPLES, Case, table, warmed

RATE, EARLY = warmed(0.1), warmed(1.0, EARLY_WARM_UP)
ADAM = {"b1": 0.8, "b2": 0.9, "eps": 1e-3}
ESTIMATED = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "estim_lr0": 1e-2}
TF = {"decay": 0.8, "eps": 1e-3, "initial_scale": 1.0, "momentum": 0.5}
COUNTS, ONES = np.arange(1, STEPS + 1), np.ones(STEPS)
B3S, ALPHAS = np.minimum(0.8 + COUNTS / 100, 0.99), np.minimum(COUNTS / 3, 5)
EVALUATED = {"read": gradtx.schedule_free_eval_params}


def before_debiasing(eps, b2):
    """The ε to add to √v̂, for an oracle that adds `eps` to √v."""
    return table(eps / np.sqrt(1 - b2**COUNTS))


def lbfgs_rates(lr):
    """torch divides the first step by the gradient's 1-norm, and gradtx by its 2-norm."""
    g = wells_gradient(START)
    return table([lr * np.linalg.norm(g) / np.abs(g).sum(), lr])


CASES = {
    "sgd": Case(lambda: gradtx.sgd(RATE, 0.8), "SGD momentum"),
    "sgd plain": Case(lambda: gradtx.sgd(RATE), "SGD"),
    "sgd nesterov": Case(
        lambda: gradtx.chain(gradtx.add_decayed_weights(0.1), gradtx.sgd(RATE, 0.8, True)),
        "SGD nesterov",
    ),
    # ε is inside the root, so torch was given it as part of the first sum.
    "adagrad": Case(lambda: gradtx.adagrad(warmed(0.5), 0.1, 1e-3), "Adagrad"),
    "adadelta": Case(lambda: gradtx.adadelta(warmed(1.0), 0.8, 1e-3, 0.1), "Adadelta"),
    "rmsprop": Case(lambda: gradtx.rmsprop(RATE, **TF), "RMSpropTF"),
    "rmsprop centered": Case(
        lambda: gradtx.rmsprop(RATE, centered=True, **TF), "RMSpropTF centered"
    ),
    "rmsprop eps outside": Case(
        lambda: gradtx.rmsprop(RATE, 0.8, 1e-3, eps_in_sqrt=False), "RMSprop"
    ),
    "rmsprop centered, eps outside": Case(
        lambda: gradtx.rmsprop(RATE, 0.8, 1e-3, eps_in_sqrt=False, centered=True),
        "RMSprop centered",
    ),
    "rmsprop debiased": Case(
        lambda: gradtx.rmsprop(RATE, 0.9, 1e-3, eps_in_sqrt=False, bias_correction=True),
        "Adam b1=0",
    ),
    "adam": Case(lambda: gradtx.adam(RATE), "Adam"),
    "adam b1=0": Case(lambda: gradtx.adam(RATE, 0.0, 0.9, 1e-3), "Adam b1=0"),
    "adamw": Case(lambda: gradtx.adamw(RATE, weight_decay=0.1, **ADAM), "AdamW"),
    "adamw masked": Case(lambda: gradtx.adamw(RATE, weight_decay=0.1, mask="w"), "AdamW on w"),
    "amsgrad": Case(
        lambda: gradtx.amsgrad(0.1, **ADAM), lambda: papers.amsgrad(0.1, **ADAM, debias=True)
    ),
    "amsgrad as published": Case(
        lambda: gradtx.amsgrad(0.1, **ADAM, bias_correction_mu=False, bias_correction_nu=False),
        lambda: papers.amsgrad(0.1, **ADAM, debias=False),
    ),
    "scale_by_amsgrad as torch": Case(
        lambda: gradtx.chain(
            gradtx.scale_by_amsgrad(**ADAM, max_before_debias=True), gradtx.sgd(RATE)
        ),
        "Adam amsgrad",
    ),
    "nadam": Case(lambda: gradtx.nadam(RATE, **ADAM), "NAdam"),
    "nadamw": Case(lambda: gradtx.nadamw(RATE, weight_decay=0.1, **ADAM), "NAdam decoupled"),
    "radam": Case(lambda: gradtx.radam(RATE, eps=before_debiasing(1e-8, 0.999)), "RAdam"),
    "radam short memory": Case(
        lambda: gradtx.radam(RATE, 0.8, 0.9, before_debiasing(1e-3, 0.9)), "RAdam short"
    ),
    "adamax": Case(lambda: gradtx.adamax(RATE, **ADAM), "Adamax"),
    "adamaxw": Case(lambda: gradtx.adamaxw(RATE, weight_decay=0.1, **ADAM), "Adamax decoupled"),
    # The authors use one ε in both places.
    "adabelief": Case(
        lambda: gradtx.adabelief(RATE, eps_root=1e-3, weight_decay=0.1, **ADAM), "AdaBelief decay"
    ),
    "adabelief defaults": Case(lambda: gradtx.adabelief(RATE), "AdaBelief"),
    "yogi": Case(
        lambda: gradtx.yogi(0.1, 0.8, 0.9, before_debiasing(1e-3, 0.9)),
        lambda: papers.yogi(0.1, **ADAM),
    ),
    # The authors have no ε inside the root, and this decay is their `no_prox`.
    "adan": Case(lambda: gradtx.adan(RATE, 0.8, 0.7, 0.9, 1e-3, 0.0, 0.1), "Adan decay"),
    "adan defaults": Case(lambda: gradtx.adan(RATE, eps_root=0.0), "Adan"),
    "ademamix": Case(lambda: gradtx.ademamix(RATE, 0.8, 0.9, 0.97, weight_decay=0.1), "AdEMAMix"),
    "ademamix warm-ups": Case(
        lambda: gradtx.ademamix(0.1, 0.8, 0.9, table(B3S), table(ALPHAS)),
        lambda: papers.ademamix(0.1, 0.8, 0.9, B3S, ALPHAS),
    ),
    "adopt": Case(lambda: gradtx.adopt(RATE), "Adopt"),
    "adopt unclipped": Case(
        lambda: gradtx.adopt(RATE, 0.8, 0.9, 0.5, use_clipping=False), "Adopt unclipped"
    ),
    "sign_sgd": Case(lambda: gradtx.sign_sgd(0.1), lambda: papers.signum(0.1, 0)),
    "signum": Case(lambda: gradtx.signum(0.1, 0.7), lambda: papers.signum(0.1, 0.7)),
    "lion": Case(lambda: gradtx.lion(RATE, 0.7, 0.9, weight_decay=0.1), "Lion"),
    "rprop": Case(lambda: gradtx.rprop(0.1, 0.3, 1.5, 0.02, 0.2), "Rprop bounded"),
    "rprop defaults": Case(lambda: gradtx.rprop(0.1), "Rprop"),
    "lars": Case(lambda: gradtx.lars(0.5, trust_coefficient=0.1), "Lars"),
    "lars nesterov": Case(
        lambda: gradtx.lars(0.5, trust_coefficient=0.1, nesterov=True), "Lars nesterov"
    ),
    "lars decay": Case(
        lambda: gradtx.lars(warmed(0.5), 0.1, trust_coefficient=0.2, momentum=0.8),
        lambda: papers.lars(0.5, 0.1, 0.2, 0.8),
    ),
    "lamb": Case(lambda: gradtx.lamb(RATE, weight_decay=0.1, **ADAM), "Lamb"),
    "fromage": Case(lambda: gradtx.fromage(RATE), lambda: papers.fromage(0.1 * WARM_UP)),
    "novograd": Case(lambda: gradtx.novograd(RATE, weight_decay=0.1, **ADAM), "NvNovoGrad"),
    # The rate does not multiply the decay, as it does in torch.
    "adafactor": Case(
        lambda: gradtx.adafactor(0.1, 2, weight_decay_rate=0.1 * 0.1), "Adafactor", (2, 3, 4)
    ),
    # With no rate the authors use min(0.01, 1/√t), and gradtx uses 1.
    "adafactor relative": Case(lambda: gradtx.adafactor(0.01, 2), "Adafactor relative"),
    "adafactor unfactored": Case(
        lambda: gradtx.adafactor(
            RATE, multiply_by_parameter_scale=False, clipping_threshold=0.7, momentum=0.8, eps=1e-3
        ),
        "Adafactor whole",
    ),
    "sm3": Case(lambda: gradtx.sm3(0.5, 0.8, 1e-3), lambda: papers.sm3(0.5, 0.8, 1e-3)),
    "sm3 three axes": Case(
        lambda: gradtx.sm3(0.5, 0.0), lambda: papers.sm3(0.5, 0, 1e-8, (2, 3, 4)), (2, 3, 4)
    ),
    # These two always debias, which the authors do on request. No rate is 0, since the authors skip
    # such a step, and gradtx counts it and gathers its gradient.
    "prodigy": Case(
        lambda: gradtx.prodigy(EARLY, beta3=0.8, estim_lr_coef=2.0, **ESTIMATED), "Prodigy tuned"
    ),
    "prodigy defaults": Case(gradtx.prodigy, "Prodigy"),
    "prodigy safeguard": Case(
        lambda: gradtx.prodigy(warmed(2.0, EARLY_WARM_UP), safeguard_warmup=True, **ESTIMATED),
        "Prodigy safeguard",
    ),
    "dadapt_adamw": Case(lambda: gradtx.dadapt_adamw(EARLY, **ESTIMATED), "DAdaptAdam tuned"),
    "dadapt_adamw defaults": Case(gradtx.dadapt_adamw, "DAdaptAdam"),
    "dog": Case(lambda: gradtx.dog(init_step=("heuristic", 0.02), weight_decay=0.1), "DoG"),
    "dog distance": Case(lambda: gradtx.dog(init_step=("distance", 0.3)), lambda: papers.dog(0.3)),
    "dog first rate": Case(
        lambda: gradtx.dog(init_step=("learning_rate", 0.2)), lambda: papers.dog(0, 0.2)
    ),
    "dowg": Case(lambda: gradtx.dowg(1.0, 0.01, 0.0), lambda: papers.dowg(0.01)),
    "cocob": Case(lambda: gradtx.cocob(alpha=2.5, weight_decay=0.1), "COCOB"),
    "momo": Case(lambda: gradtx.momo(warmed(3.0, EARLY_WARM_UP), 0.8, 1.0, 0.1), "MoMo"),
    "momo adaptive": Case(
        lambda: gradtx.momo(warmed(3.0, EARLY_WARM_UP), 0.9, -5.0, 0.1, True), "MoMo adaptive"
    ),
    "momo_adam": Case(
        lambda: gradtx.momo_adam(warmed(3.0, EARLY_WARM_UP), 0.8, 0.9, 1e-3, 1.0, 0.1), "MoMo-Adam"
    ),
    "momo_adam adaptive": Case(
        lambda: gradtx.momo_adam(warmed(3.0, EARLY_WARM_UP), 0.8, 0.9, 1e-3, -5.0, 0.1, True),
        "MoMo-Adam adaptive",
    ),
    "acprop": Case(
        lambda: gradtx.acprop(0.1, eps_root=1e-3, **ADAM), lambda: papers.acprop(0.1, **ADAM)
    ),
    "simplified_ademamix": Case(
        lambda: gradtx.simplified_ademamix(0.05, 0.9, 0.8, 0.5),
        lambda: papers.simplified_ademamix(0.05, 0.9, 0.8, 0.5),
    ),
    "inject_hyperparams": Case(
        lambda: gradtx.inject_hyperparams(gradtx.adamw)(RATE, weight_decay=0.1, **ADAM), "AdamW"
    ),
    "madgrad": Case(lambda: gradtx.madgrad(RATE, 0.5, 0.1, 1e-3), "MADGRAD warm-up"),
    "madgrad defaults": Case(lambda: gradtx.madgrad(0.1), "MADGRAD"),
    "polyak_sgd": Case(
        lambda: gradtx.polyak_sgd(0.7, warmed(0.8), eps=0.1),
        lambda: papers.polyak(0.7, 0.8 * WARM_UP, eps=0.1),
    ),
    "polyak_sgd defaults": Case(gradtx.polyak_sgd, lambda: papers.polyak(1, ONES)),
    "polyak_sgd sps+": Case(
        lambda: gradtx.polyak_sgd(f_min=25.0, variant="sps+"),
        lambda: papers.polyak(1, ONES, 25, positive=True),
    ),
    # The warm-up starts at 0, a step before the authors', so they were given it as a schedule.
    "schedule_free_sgd": Case(
        lambda: gradtx.schedule_free_sgd(0.2, 5), "SGDScheduleFree warm-up", **EVALUATED
    ),
    "schedule_free_sgd decay": Case(
        lambda: gradtx.schedule_free_sgd(0.2, None, 0.8, 0.1), "SGDScheduleFree", **EVALUATED
    ),
    "schedule_free_adamw": Case(
        lambda: gradtx.schedule_free_adamw(0.1, 5, weight_decay=0.1, **ADAM),
        "AdamWScheduleFree",
        **EVALUATED,
    ),
    # A pair with s·y ≤ 0 is ignored but keeps its place, unlike in torch, so no memory fills here.
    "lbfgs": Case(
        lambda: gradtx.lbfgs(lbfgs_rates(0.3), STEPS, linesearch=None), "LBFGS", steady=True
    ),
    "lbfgs defaults": Case(gradtx.lbfgs, lambda: searches.lbfgs(10, searches.wolfe()), steady=True),
    "lbfgs backtracking": Case(
        lambda: gradtx.lbfgs(None, 3, False, gradtx.scale_by_backtracking_linesearch(30)),
        lambda: searches.lbfgs(3, searches.armijo(1e-4, 0.8, 1.5, 1), scaled=False),
        steady=True,
    ),
    "sophia": Case(
        lambda: gradtx.sophia(0.1, 0.8, 0.7, 1e-3, 0.1, None, 3.0, 0.9, 3),
        lambda: papers.sophia(0.1, 0.8, 0.7, 1e-3, 0.1, 3, 0.9, 3),
    ),
    "optimistic_gradient_descent": Case(
        lambda: gradtx.optimistic_gradient_descent(0.1, 0.8, 0.5),
        lambda: papers.optimistic(0.08, 0.05),
    ),
    # The paper has no Nesterov momentum.
    "optimistic_adam": Case(
        lambda: gradtx.optimistic_adam(0.1, nesterov=False),
        lambda: papers.optimistic(0.1, 0.1, AdamDirection()),
    ),
    "optimistic_adam_v2": Case(
        lambda: gradtx.optimistic_adam_v2(0.1, alpha=0.8, beta=0.5, nesterov=False, **ADAM),
        lambda: papers.optimistic(0.08, 0.05, AdamDirection(**ADAM)),
    ),
    # test_noise.py checks the noise.
    "dpsgd": Case(
        lambda: gradtx.dpsgd(0.5, 2.0, 0.0, 0, 0.8),
        lambda: papers.private(Momentum(0.5, 0.8), 2, EXAMPLES),
    ),
}
