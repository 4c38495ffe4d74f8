"""Comparing an op with a few lines of plain torch, forward and backward."""

import torch

from tests.devices import DEVICE


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_()


def plain_attention(query, key, value, bias):
    return (query @ key.mT / query.shape[-1] ** 0.5 + bias).softmax(-1) @ value


def assert_same_both_ways(found, expected, inputs, tolerance=2e-5):
    """The two results, and their gradients for `inputs`."""
    torch.testing.assert_close(found.to(expected.dtype), expected, atol=tolerance, rtol=tolerance)
    weights = torch.randn(expected.shape).to(expected)
    grads = [torch.autograd.grad((each * weights).sum(), inputs) for each in (found, expected)]
    torch.testing.assert_close(*grads, atol=tolerance, rtol=tolerance)
