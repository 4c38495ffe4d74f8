import pytest

from mylib import MylibError
from mylib.ops.op_builder import SpatialInferenceBuilder
from mylib.ops.transformer.inference.bias_add import nhwc_bias_add
from tests.layers.comparing import assert_same_both_ways, randn


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("is_image", [True, False])
def test_it_adds_along_the_channels(is_image, count):
    shape = (2, 3, 3, 3) if is_image else (2, 3, 3)
    inputs = [randn(*shape), randn(3), randn(*shape), randn(3)][:count]
    # An image's channels are its dimension 1, though they come last in memory.
    given = [each.movedim(-1, 1) if each.dim() == 4 else each for each in inputs]
    found = nhwc_bias_add(*given)
    assert found.stride() == given[0].stride()
    assert_same_both_ways(found.movedim(1, -1) if is_image else found, sum(inputs), inputs)


def test_wrong_inputs_are_named():
    op, image = SpatialInferenceBuilder().load(), randn(2, 3, 4, 5)
    with pytest.raises(MylibError, match=r"bias of the shape \[channels=3\], and got \[5\]"):
        op.nhwc_bias_add(image, randn(5))
    with pytest.raises(MylibError, match=r"other in torch\.float16 and activation in"):
        op.nhwc_bias_add_add(image, randn(3), image.half())
