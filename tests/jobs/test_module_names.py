"""The module table of a loop, with the names that the program itself uses."""

import pytest
import torch
from torch import nn

import profiler


class Pipeline:
    def __init__(self):
        self.unet = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sequential(nn.Conv2d(4, 4, 1)))


pipeline = Pipeline()
inner = pipeline.unet[1]


@pytest.fixture(autouse=True)
def as_in_a_program_that_has_compiled_nothing():
    torch._dynamo.utils.counters.clear()


def rows(recording):
    [case] = recording.result.to_dict()["cases"]
    return {row["name"]: row for row in case["modules"]}


def test_a_module_is_named_after_a_global_or_after_its_call_or_after_its_class():
    head, others, x = nn.Conv2d(4, 2, 1), [nn.Conv2d(2, 2, 1) for _ in "ab"], torch.ones(1, 3, 5, 5)
    plain = nn.Module._call_impl
    with profiler.record() as recording:
        for _ in range(2):
            others[1](others[0](head(pipeline.unet(x)))).sum().backward()
            profiler.step()
    convolutions = {name: row for name, row in rows(recording).items() if row["type"] == "Conv2d"}
    assert {*convolutions} == {"pipeline.unet.0", "pipeline.unet.1.0", "head", "Conv2d", "Conv2d#2"}
    assert all(0 < row["backward_us"] < row["total_us"] for row in convolutions.values())
    assert nn.Module._call_impl is plain


def test_a_recording_may_end_inside_a_call_and_a_model_may_compile_in_it():
    class Stepping(nn.Sequential):
        def forward(self, x):
            profiler.step()
            return super().forward(x)

    net, x = Stepping(nn.Conv2d(3, 4, 3)), torch.ones(1, 3, 5, 5)
    with profiler.record() as recording:
        for _ in range(25):
            net(x)
    assert "net.0" in rows(recording)

    graphs = []
    compiled = torch.compile(net[0], backend=lambda graph, _: graphs.append(graph) or graph.forward)
    with profiler.record():
        compiled(x)
    compiled(x)
    assert len(graphs) == 1
