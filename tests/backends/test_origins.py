"""Modules under the compiler, and under a tuned plan."""

import shutil

import pytest
import torch

import profiler
from profiler.backends.inductor_origins import InductorOrigins, launch_origins
from profiler.tuning.tracing import marking
from tests.tuning.support import COMPILED, TRACED, program_of, tuned_copy

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


class Block(torch.nn.Module):
    def __init__(self, channels, breaks):
        super().__init__()
        self.conv, self.act = torch.nn.Conv2d(4, channels, 1, bias=False), torch.nn.ReLU(True)
        self.breaks = breaks

    def forward(self, x):
        y = self.conv(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.act(y)


def net(breaks=False):
    return torch.nn.Sequential(Block(4, breaks), Block(6, False)).eval()


X = torch.ones(1, 4, 5, 5)
FLOPS = {"0.conv": 2 * 25 * 4 * 4, "1.conv": 2 * 25 * 4 * 6}


@needs_compiler
@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_kernels_have_their_modules(breaks):
    [case] = profiler.profile(net(breaks), X, variants=["compile"], max_time=0.01).cases
    assert {row.name: row.flops for row in case.modules if row.flops} == FLOPS
    [last] = [row for row in case.modules if row.name == "1.act"]
    assert (last.type, last.parent_types) == ("ReLU", ["Block"])


@pytest.mark.parametrize("rewrites", [TRACED, pytest.param(COMPILED, marks=needs_compiler)])
@torch.no_grad()
def test_a_plans_ops_have_their_modules_only_while_they_are_marked(rewrites):
    module = net()
    tuned, origins = tuned_copy(module, X, call_rewrites=rewrites), InductorOrigins(module, True)
    with origins.watching():
        tuned(X)

    def flops():
        with torch.profiler.profile(record_shapes=True) as recording:
            torch.testing.assert_close(tuned(X), module_output)
        rows = profiler.read_trace(recording, by="module").rows
        return {row.name: row.flops for row in rows if row.flops}

    module_output = module(X)
    with marking(program_of(tuned), origins):
        assert flops() == FLOPS
    assert flops() == {"(unattributed)": sum(FLOPS.values())}


# This has the form of Inductor's code for a GPU.
GPU_CODE = """
def call(args):
    with torch.cuda._DeviceGuard(0):
        # Topologically Sorted Source Nodes: [x], Original ATen: [aten.convolution]
        stream0 = get_raw_stream(0)
        triton_poi_fused_convolution_0.run(arg0, buf0, 96, stream=stream0)
        # Topologically Sorted Source Nodes: [x], Original ATen: [aten.convolution]
        buf1 = extern_kernels.convolution(buf0, arg1)
        # Topologically Sorted Source Nodes: [x, x_1, out], Original ATen: [aten.relu]
        triton_poi_fused_convolution_relu_1.run(buf1, arg2, 96, stream=stream0)
        triton_poi_fused_2.run(arg3, buf2, 96, stream=stream0)
        # Topologically Sorted Source Nodes: [x, x_1, out], Original ATen: [aten.convolution]
        buf3 = extern_kernels.convolution(buf1, buf2)
"""


def test_a_pointwise_kernel_is_not_given_to_the_convolution_that_it_feeds():
    first, relu, second = ("a", "Conv2d"), ("b", "ReLU"), ("c", "Conv2d")
    origins = {"x": first, "x_1": relu, "out": second}
    assert launch_origins(GPU_CODE, origins) == {6: first, 8: first, 10: relu, 13: second}


def test_cached_code_with_other_names_gets_no_modules():
    assert launch_origins(GPU_CODE, {"x": ("a", "Conv2d"), "out": ("c", "Conv2d")}) == {}
