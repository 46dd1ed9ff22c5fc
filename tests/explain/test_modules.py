"""Whose each kernel is: in anyone's trace, and inside a CUDA graph."""

import msgspec
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import profiler
from profiler.explain.attribution.graph_replay import with_replayed_ops
from profiler.explain.attribution.modules import module_rows
from profiler.explain.evidence import Evidence
from profiler.explain.fusion.groups import fused_groups
from profiler.trace.events import Op, scope_name
from profiler.trace.reader import read_trace
from tests.support import DATA, PUBLIC, SAMPLE, cli, explained, recorded

WITH_STACK = DATA / "loops/with_stack.pt.trace.json.gz"
NOBODY = "(unattributed)"


def times(path, *args, key="total_us"):
    return {row["name"]: row[key] for row in explained(path, *args)["rows"]}


def test_with_stack_gives_modules_to_both_passes():
    report = explained(WITH_STACK, "--by=module")
    rows = {row["name"]: row for row in report["rows"]}
    assert sum(row["total_us"] for row in rows.values()) == pytest.approx(report["device_time_us"])
    assert rows[NOBODY]["share"] < 0.03
    conv = rows["Net_0.Sequential_0.Block_3.Conv2d_3"]
    assert (conv["type"], conv["parent_types"]) == ("Conv2d", ["Net", "Sequential", "Block"])
    assert conv["flops"] == 4 * 3 * 2 * 64 * 112 * 112 * 256 * 256 * 9
    assert 0.6 < conv["backward_us"] / conv["total_us"] < 0.7


def test_the_public_vit_has_a_module_for_every_kernel():
    if not (path := PUBLIC / "mi300_vit.json.gz").exists():
        pytest.skip("needs the public traces")
    assert times(path, "--depth=1") == {"ViTModel_0": pytest.approx(1716.301)}
    assert times(path, "--by=class", key="device_events")["LayerNorm"] == 25


def test_depths_and_classes_sum_the_same_time():
    own = times(WITH_STACK, "--by=module")
    for options in (["--depth=1"], ["--depth=3"], ["--by=class"], ["--by=class", "--depth=3"]):
        assert sum(times(WITH_STACK, *options).values()) == pytest.approx(sum(own.values()))
    block = "Net_0.Sequential_0.Block_3"
    inside = sum(time for name, time in own.items() if name.startswith(block))
    assert times(WITH_STACK, "--depth=3")[block] == pytest.approx(inside)
    norms = sum(time for name, time in own.items() if "BatchNorm2d" in name)
    assert times(WITH_STACK, "--by=class")["BatchNorm2d"] == pytest.approx(norms)
    assert "Block" in times(WITH_STACK, "--by=class", "--depth=3")


def test_the_tree_rolls_up_unless_a_filter_has_left_modules_out():
    lines = cli("trace", WITH_STACK, "--by=module", "--top=1").stdout.splitlines()
    tree = [line.split(" ms")[0].split() for line in lines if "_0  " in line or "_3  " in line]
    assert tree == [  # These are for one of the four steps.
        ["Net_0", "16.0"],
        ["·", "Sequential_0", "13.7"],
        ["·", "·", "Block_3", "6.94"],
        ["·", "·", "·", "Conv2d_3", "3.52"],
    ]
    page = cli("trace", WITH_STACK, "--by=module", "--filter=Conv2d_3").stdout
    assert "Net_0.Sequential_0.Block_3.Conv2d_3" in page
    assert "· Sequential_0" not in page


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_forward_pass_goes_to_its_own_modules(reentrant):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 8), nn.Tanh())
            self.head = nn.Linear(8, 10)

        def forward(self, x):
            return self.head(checkpoint(self.inner, x, use_reentrant=reentrant))

    net = Net()
    with torch.profiler.profile(with_stack=True, record_shapes=True) as recording:
        net(torch.ones(2, 4, requires_grad=True)).sum().backward()
    rows = profiler.read_trace(recording, by="module").rows
    assert {row.name: row.flops for row in rows if row.flops} == {
        "Net_0.Sequential_0.Linear_0": 4 * 2 * 2 * 4 * 6,
        "Net_0.Sequential_0.Linear_1": 4 * 2 * 2 * 6 * 8,
        "Net_0.Linear_2": 3 * 2 * 2 * 8 * 10,
    }


@pytest.fixture
def plain():
    return read_trace(SAMPLE / "001-eager.pt.trace.json.gz")


@pytest.fixture
def replayed():
    return read_trace(SAMPLE / "004-cuda_graph.pt.trace.json.gz")


def test_a_replay_gets_the_ops_of_the_plain_call_and_keeps_its_own_times(replayed, plain):
    matched, eager = Evidence(with_replayed_ops(replayed, plain)), Evidence(plain)
    assert [e.op for e in matched.trace.events] == [e.op for e in plain.events]
    assert [e.duration for e in matched.trace.events] == [e.duration for e in replayed.events]
    [ours], [theirs] = matched.convs, eager.convs
    assert (ours.calls, ours.flops) == (30, theirs.flops)
    assert theirs.total_us != ours.total_us == pytest.approx(theirs.total_us, rel=0.1)
    assert fused_groups(matched) == []


def test_a_replay_gets_the_modules_of_the_plain_call(replayed, plain):
    convs = [op for op in plain.ops if op.name == "aten::conv2d"]
    plain.scopes = [
        Op(scope_name(f"conv{n % 10}", "Conv2d"), op.thread, op.start, op.end, 0, None)
        for n, op in enumerate(convs)
    ]
    ours, theirs = (
        {row.name: row.total_us for row in module_rows(Evidence(trace))}
        for trace in (with_replayed_ops(replayed, plain), plain)
    )
    assert len(ours) == 11
    assert ours == pytest.approx(theirs, rel=0.1)


def test_an_op_with_a_kernel_that_differs_is_left_out_whole(replayed, plain):
    lost = next(e for e in replayed.events if "nhwcToNchw" in e.name)
    fewer = msgspec.structs.replace(replayed, events=[e for e in replayed.events if e is not lost])
    evidence = Evidence(with_replayed_ops(fewer, plain))
    assert evidence.convs == []
    assert {row.name for row in evidence.roofline} == {NOBODY, "aten::add_", "aten::relu_"}


def test_the_convolutions_of_another_workload_are_not_matched(plain):
    other = read_trace(recorded("chain_cuda_graph"))
    assert Evidence(with_replayed_ops(other, plain)).convs == []
