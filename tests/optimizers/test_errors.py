import pytest

import gradtx


@pytest.mark.parametrize(
    ("name", "argument"), [("sophia", "hessian_diagonal_fn"), ("shampoo", "grafting")]
)
def test_a_bad_part_is_reported_under_the_name_that_it_was_passed_by(name, argument):
    with pytest.raises(ValueError, match=f"{name}: {argument} must be a transformation"):
        getattr(gradtx, name)(0.1, **{argument: gradtx.adam})
