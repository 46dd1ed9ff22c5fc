"""Whether a trace must be recorded again on every thread."""

import msgspec
import pytest

from profiler.measure.collectors.trace import misses_a_thread
from profiler.trace.events import in_backward
from profiler.trace.reader import read_trace
from tests.support import DATA


@pytest.mark.parametrize("name", ["resnet18_compile", "convnext_bf16_cl_train", "streams"])
def test_a_call_on_its_own_thread_and_autograds_is_whole(name):
    assert not misses_a_thread(read_trace(DATA / f"h200_{name}.pt.trace.json.gz"))


def test_kernels_from_a_thread_with_no_ops_are_noticed():
    trace = read_trace(DATA / "h200_convnext_bf16_cl_train.pt.trace.json.gz")
    [other] = {op.thread for op in trace.ops if in_backward(op)}
    ops = [op for op in trace.ops if op.thread != other]
    assert misses_a_thread(msgspec.structs.replace(trace, ops=ops))
