"""AOTInductor packages, which need a C++ compiler."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import profiler
from profiler.tuning.rewrites.batch_norm import fold_batch_norm
from profiler.tuning.rewrites.folding import fold_width
from profiler.tuning.rewrites.general import general_kernel
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.runtime.exporting import export_as_written, with_rewrites
from profiler.tuning.runtime.in_place import runners_of
from profiler.workload.keywords import Keywords
from profiler.workload.scenario import Workload
from tests.support import ROOT, cli, refused
from tests.tuning.support import DEVICE, clock, plan_for, setting_the_clock, small_net, tuned_copy

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

NET = """
import torch
from torch import nn
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * (1 if x.size(2) > 4 else 2)
def net():
    torch.manual_seed(0)
    return Net(nn.Conv1d(2, 3, 3, padding=1), nn.Tanh(), nn.ConvTranspose1d(3, 1, 2, 2))
"""


def test_a_package_serves_any_size_with_torch_alone_and_refuses_other_inputs():
    Path("net.py").write_text(setting_the_clock() + NET)
    inputs = "--input=1x2x8", "--also=3x2x20"
    cli(
        "model",
        "net.py:net",
        *inputs,
        "--variants=eager",
        "--device=cpu",
        "--tune",
        "--budget=5",
        "--package=model.pt2",
    )
    [loading] = re.findall(
        r"```python\n(.*?_aoti\..*?)```",
        (ROOT / "docs/packages.md").read_text().rpartition("## Loading")[2],
        re.S,
    )
    program = f"""
import sys
sys.modules["profiler"] = None
{NET}
x = torch.randn(5, 2, 31)
{loading}
with torch.no_grad():
    torch.testing.assert_close(y, net()(x))
    torch.testing.assert_close(model.run([x[:1, :, :5].clone()])[0], net()(x[:1, :, :5]))
for wrong in (x[..., :9], x.double(), x[:, :1].clone(), x[..., :4].clone()):
    try:
        model.run([wrong])
    except RuntimeError:
        print("refused")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["refused"] * 4, done.stderr


@dataclass
class Output:
    sample: torch.Tensor
    extras: tuple


class Scaling(nn.Sequential):
    def forward(self, x, times, *, scale):
        y = super().forward(x) * scale
        return Output(y * times, (y.mean(), None))


@torch.no_grad()
def test_a_fixed_size_is_exported_with_its_rewrites_and_its_weights_prepared():
    net, x, scale = (
        Scaling(nn.Conv2d(4, 4, 3, padding=1), *small_net()[1:]).eval(),
        torch.randn(2, 4, 8, 8),
        torch.tensor(2.0),
    )
    steps = (fold_batch_norm,), (channels_last,), (fold_width, 2)
    tuned = profiler.with_plan(net, plan_for(nn.Sequential(*net), x, steps=steps))
    example, [plan] = (
        Workload(net, (x, 3, Keywords(scale=scale))),
        runners_of(tuned)["forward"].plan.examples,
    )
    program = with_rewrites(export_as_written(example, []), example, [], plan)
    found, expected = program.module()(2 * x, 3, scale=scale + 1), net(2 * x, 3, scale=scale + 1)
    torch.testing.assert_close(found, vars(expected), check_stride=True)
    assert sorted(it.shape for it in program.state_dict.values()) == [(8,), (8, 8, 3, 3)]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:The package")
@pytest.mark.parametrize("sizes", [[8], [8, 200]], ids=["fixed", "varying"])
@torch.no_grad()
def test_on_a_gpu_a_package_holds_our_kernels(sizes):
    net = nn.Sequential(*small_net(), nn.Conv2d(4, 16, 3)).to(DEVICE).eval()
    inputs = [torch.randn(2, 4, 8, size, device=DEVICE) for size in sizes]
    with clock(lambda name: 0.01 * 0.5 ** (("_kernel" in str(name)) + ("chosen" in str(name)))):
        tuned = profiler.tune(net, inputs[0], also=inputs[1:])
    tuned.save("model.pt2")
    package = torch._inductor.aoti_load_package("model.pt2")
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(package(inputs[-1]), net(inputs[-1]), atol=1e-2, rtol=0)
    assert any("fuseprof_" in event.name for event in profile.events())


class Branching(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


def test_what_cannot_be_a_package_gets_the_reason_and_leaves_the_old_file():
    Path("model.pt2").write_text("old")
    net, x = Branching(2, 2, 3), torch.ones(1, 2, 5, 5)
    causes = {
        r"exported whole: .*\(test_package.py, line \d+\)": profiler.with_plan(
            net, plan_for(net, x), x
        ),
        "needs example inputs": tuned_copy(net, x),
        "is for inference": tuned_copy(net, x, training=True),
    }
    for cause, tuned in causes.items():
        with pytest.raises(profiler.InputError, match=cause):
            tuned.save("model.pt2")
    assert Path("model.pt2").read_text() == "old"
    layer = "layer", "Conv2d(2, 2, 3)", "--input=1x2x5x5"
    assert "Add --tune" in refused(*layer, "--package=model.pt2")
    assert "takes a .pt2 file" in refused(*layer, "--tune", "--package=none/model.pt2")
    assert "one case of inference" in refused(*layer, "--tune", "--backward", "--package=model.pt2")


def test_a_compiler_that_fails_without_our_kernels_too_gets_the_reason():
    net, x = nn.Conv2d(16, 16, 3).to(DEVICE), torch.ones(1, 16, 5, 5, device=DEVICE)
    steps = (channels_last,), (general_kernel, 64, 16, 1, "plain")
    tuned = profiler.with_plan(net, plan_for(net, x, steps=steps), x)
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.warns(UserWarning, match="without generated kernels"),
        pytest.raises(profiler.InputError, match=r"Compiling the package failed.*as .json"),
    ):
        tuned.save("model.pt2")
