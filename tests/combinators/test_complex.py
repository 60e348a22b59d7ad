"""Inside `split_real_and_imaginary`, a complex leaf is two real ones."""

import numpy as np
import optax
import pytest

import gradtx
from tests.support import assert_close, draw, draws, outputs, train

split = gradtx.split_real_and_imaginary


def test_each_part_has_its_own_trust_ratio():
    z = np.complex64([1 + 10j, 2 + 20j])
    assert_close(outputs(split(gradtx.lamb(0.1)), [z], z)[0][0], -0.1 * 2.5**0.5 * (1 + 10j))


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.novograd(0.1),
        gradtx.adafactor(0.1, 2),
        gradtx.cautious(gradtx.adam(0.1)),
        gradtx.centralize(),
        gradtx.stateless_with_tree_map(lambda g, _: g / abs(g).sum()),
        *(
            pytest.param(tx, marks=pytest.mark.exhaustive)
            for tx in (
                gradtx.sm3(0.1),
                gradtx.muon(0.1),
                gradtx.soap(0.1),
                gradtx.prodigy(estim_lr0=0.1),
                gradtx.lbfgs(0.1, linesearch=None),
                gradtx.lookahead(gradtx.lars(1.0), 2, 0.5),
                gradtx.chain(gradtx.clip_by_global_norm(0.1), optax.adam(0.1)),
            )
        ),
    ],
    ids=lambda tx: tx.name,
)
def test_it_gives_the_result_for_a_tree_of_the_parts(tx):
    def parts(tree):
        return {
            "real": {k: z.real for k, z in tree.items()},
            "imag": {k: z.imag for k, z in tree.items()},
        }

    params, gradients = draw(0, np.complex64), draws(3, np.complex64)
    expected, _ = train(tx, parts(params), map(parts, gradients))
    assert_close(parts(train(split(tx), params, gradients)[0]), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "tx",
    [
        optax.lamb(0.1),
        gradtx.galore(0.1),
        gradtx.adapt_learning_rate(gradtx.identity(), 0.1, per_leaf=True),
        gradtx.dpsgd(0.1, 1.0, 0.0, key=0),
    ],
)
def test_what_cannot_see_two_leaves_is_refused(tx):
    with pytest.raises(ValueError, match=r"as two leaves. Put it outside"):
        train(split(tx), draw(0, np.complex64), draws(1, np.complex64))
