import math
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.graph_helpers import assert_matches_reference, check_triton_kernel, make_tied_features
from tests.helpers import ROOT, run_python
from wigseg.ops.graph import compute_max_relative, nearest_neighbours
from wigseg.ops.windows import WindowGrid


@st.composite
def draw_cases(draw, max_size=19):
    size = draw(st.sampled_from([8, 8, 7, 4]))
    grid = WindowGrid(size, draw(st.integers(0, size - 1)), draw(st.integers(0, size - 1)))
    shape = (draw(st.integers(1, 2)), draw(st.integers(1, max_size)), draw(st.integers(1, max_size)))
    return (
        shape,
        draw(st.sampled_from([8, 16, 24, 52])),
        grid,
        draw(st.sampled_from([1, 3, 9, 16])),
        draw(st.booleans()),
    )


def find_neighbors_with_loops(features, grid, k, adaptive):
    """The paper's definition, one node at a time."""
    height, width, channels = features.shape
    normalized = features / np.linalg.norm(features, axis=-1, keepdims=True)
    omegas = [10000 ** (-m / (channels / 4)) for m in range(channels // 4)]
    windows = {}
    for y, x in np.ndindex(height, width):
        windows.setdefault(((y + grid.top) // grid.size, (x + grid.left) // grid.size), []).append((y, x))
    neighbors = {}
    for nodes in windows.values():
        count = min(len(nodes), max(min(3, k), k * len(nodes) // grid.size**2) if adaptive else k)
        for y, x in nodes:
            distances = [
                ((normalized[y, x] - normalized[v, u]) ** 2).sum()
                - 2 / channels * sum(math.cos((y - v) * w) + math.cos((x - u) * w) for w in omegas)
                for v, u in nodes
            ]
            neighbors[y, x] = {nodes[j][0] * width + nodes[j][1] for j in np.argsort(distances)[:count]}
    return neighbors


@given(draw_cases(max_size=10))
def test_nearest_neighbours_matches_paper_definition(case):
    (_, height, width), channels, *graph_arguments = case
    features = torch.randn(1, height, width, channels, dtype=torch.float64)
    actual = nearest_neighbours(features, *graph_arguments)[0]
    for node, expected in find_neighbors_with_loops(features[0].numpy(), *graph_arguments).items():
        assert set(actual[node].tolist()) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@given(case=draw_cases(), ties=st.booleans())
def test_cpu_kernel_matches_reference(dtype, case, ties):
    shape, channels, *graph_arguments = case
    torch.manual_seed(sum(shape))
    features = make_tied_features(shape, channels) if ties else torch.randn(*shape, channels)
    assert_matches_reference(compute_max_relative, features.to(dtype), *graph_arguments)


def test_nearest_neighbours_ties_select_lower_index():
    actual = nearest_neighbours(torch.ones(1, 8, 8, 16), WindowGrid(8), k=3)
    assert actual[0, 3, 3].tolist() == [2 * 8 + 3, 3 * 8 + 2, 3 * 8 + 3]


def test_cpu_kernel_saved_tensors_are_independent_of_k():
    saved_sizes = []
    features = torch.randn(1, 16, 16, 32, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_sizes.append(x.nbytes) or x, lambda x: x):
        output = compute_max_relative(features, WindowGrid(8), 9)
    assert sum(saved_sizes) == output.nbytes + 16 * 16 * 8


def test_cpu_kernel_propagates_nan():
    features = torch.randn(1, 8, 16, 8)
    features[0, 0, 0] = torch.nan
    output = compute_max_relative(features, WindowGrid(8), 9)
    assert output[0, 0, 0].isnan().all() and output[0, :, 8:].isfinite().all()


def test_cpu_kernel_keeps_thread_count_and_runs_in_forked_workers():
    script = """
import numba, torch
from wigseg.ops.graph import compute_max_relative, WindowGrid
x = torch.randn(1, 32, 32, 8)
step = lambda _=None: compute_max_relative(x, WindowGrid(8), 9)
torch.set_num_threads(3)
expected = step()
assert (torch.get_num_threads(), numba.get_num_threads()) == (3, 3)
loader = torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=step, multiprocessing_context="fork")
print(sum(torch.equal(result, expected) for result in loader))
"""
    assert run_python("-c", script, env=os.environ | {"NUMBA_NUM_THREADS": "4"}, timeout=120).strip() == "2"


def test_triton_kernel_in_interpreter_matches_reference():
    pytest.importorskip("triton")
    script = "from tests.graph_helpers import check_triton_kernel as check; check('cpu'); print('same')"
    assert "same" in run_python("-c", script, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=ROOT)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_triton_kernel_on_gpu_matches_reference():
    check_triton_kernel("cuda")


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_triton_kernels_compile_for_sm_90(dtype):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from wigseg.ops.graph_triton import CHUNK, aggregate_max_kernel, find_neighbors_kernel

    pointers = {"features": dtype, "pairs": dtype, "result": "fp32", "bias": "fp32", "counts": "i64"}
    pointers["neighbors"] = "i8"
    for kernel, extra in (
        (find_neighbors_kernel, {}),
        *((aggregate_max_kernel, {"BACKWARD": flag}) for flag in (False, True)),
    ):
        constants = {"SIZE": 8, "CHANNELS": 48, "K": 9, "CHUNK": CHUNK, **extra}
        signature = {
            name: "constexpr" if name in constants else f"*{pointers[name]}" if name in pointers else "i32"
            for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert ".target sm_90" in triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]


def test_reference_operator_copies_no_table_to_device():
    operators = []

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            operators.append(operator)
            return operator(*arguments, **keywords or {})

    with FakeTensorMode(), OperatorRecorder():
        compute_max_relative(torch.zeros(1, 9, 9, 8), WindowGrid(8), 9)
    assert (
        operators and torch.ops.aten.lift_fresh.default not in operators
    )  # The operator of `torch.tensor(data)`.
