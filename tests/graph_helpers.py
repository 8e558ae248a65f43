"""Checks of the graph kernels. A subprocess can import them without the start-up time of mmseg."""

import torch

from wigseg.ops.graph import FusedMaxRelative, max_relative_plain
from wigseg.ops.windows import WindowGrid


def assert_matches_reference(function, features, *graph_arguments):
    features.requires_grad_()
    actual, expected = function(features, *graph_arguments), max_relative_plain(features, *graph_arguments)
    assert torch.equal(actual, expected)
    weights = torch.randint_like(actual, -3, 4)  # Integers sum exactly in any order.
    assert torch.equal(*(torch.autograd.grad(result, features, weights)[0] for result in (actual, expected)))


def make_tied_features(shape, channels):
    """A few distinct nodes of length 2 or 0, so that distances and maxima tie exactly."""
    palette = torch.zeros(5, channels)
    for row in palette[1:]:
        row[torch.randperm(channels)[:4]] = torch.tensor([1.0, 1, -1, 1])
    return palette[torch.randint(5, shape)]


def check_triton_kernel(device):
    from wigseg.ops import graph_triton

    def run_triton_kernel(features, *graph_arguments):
        return FusedMaxRelative.apply(features, *graph_arguments, graph_triton)

    torch.manual_seed(0)
    for grid, adaptive in ((WindowGrid(8), True), (WindowGrid(8, 4, 4), False), (WindowGrid(7, 3, 6), True)):
        for features in (
            torch.randn(2, 3, 9, 40),
            make_tied_features((1, 9, 8), 8),
            torch.randn(1, 1, 1, 8),
        ):
            assert_matches_reference(run_triton_kernel, features.to(device), grid, 9, adaptive)
    assert_matches_reference(
        run_triton_kernel, torch.randn(1, 8, 9, 16).half().to(device), WindowGrid(8), 9, True
    )
    if device == "cuda":  # The interpreter does not round to bfloat16 as a GPU does.
        assert_matches_reference(
            run_triton_kernel, torch.randn(2, 20, 20, 48).bfloat16().cuda(), WindowGrid(8), 9, True
        )
