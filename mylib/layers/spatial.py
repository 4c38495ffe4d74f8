"""The bias additions of diffusion models' convolutions and attention."""

from torch import Tensor

from mylib.layers.checks import check_floats, check_shape

_OP = "nhwc_bias_add"


def nhwc_bias_add(
    activation: Tensor, bias: Tensor, other: Tensor | None = None, other_bias: Tensor | None = None
) -> Tensor:
    """`activation + bias + other + other_bias`, where a bias has one value for each channel.

    `activation` is [batch, channels, height, width] or [batch, length, channels]. The result is
    the only tensor that is allocated, and has its memory format, which is usually channels-last.
    """
    is_image = isinstance(activation, Tensor) and activation.dim() >= 4
    dims = ("batch", "channels", "height", "width") if is_image else ("batch", "length", "channels")
    check_shape(_OP, "activation", activation, **dict.fromkeys(dims))
    sizes = dict(zip(dims, activation.shape, strict=True))
    given = {"bias": bias}
    check_shape(_OP, "bias", bias, channels=sizes["channels"])
    if other is not None:
        given["other"] = other
        check_shape(_OP, "other", other, **sizes)
    if other_bias is not None:
        given["other_bias"] = other_bias
        check_shape(_OP, "other_bias", other_bias, channels=sizes["channels"])
    check_floats(_OP, activation=activation, **given)

    if other_bias is not None:
        bias = bias + other_bias
    result = activation + (bias[:, None, None] if is_image else bias)
    return result if other is None else result.add_(other)


# The names of these cases in the module that DeepSpeed's builder loads.
nhwc_bias_add_add = nhwc_bias_add_bias_add = nhwc_bias_add
