"""Each way to install, into an environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from tests.support import ROOT, TINY
from tests.tuning.support import plan_for

pytestmark = pytest.mark.install
DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
SERVER = """
import json, pathlib, torch
net, file = torch.nn.Conv2d(8, 8, 3).eval(), pathlib.Path("run/run.json")
while not file.exists() or json.loads(file.read_text())["tuning"]["outcome"] == "pending":
    with torch.no_grad():
        net(torch.ones(8, 8, 64, 64))
"""
BACKEND = """
import torch
net, x = torch.nn.Conv2d(2, 2, 3), torch.randn(1, 2, 8, 8)
compiled = torch.compile(net, backend="fuseprof", options={"plan": "plan.json"})
with torch.no_grad():
    torch.testing.assert_close(compiled(x), net(x))
"""


def run(*args, cwd=None):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(args, cwd=cwd, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def bin(tmp_path_factory):
    """An environment with the user's own torch, and the oldest dependencies that are declared."""
    folder, lent = tmp_path_factory.mktemp("env"), tmp_path_factory.mktemp("lent")
    venv.create(folder, symlinks=True)
    own = distribution("torch")
    others = [each.replace(">=", "==") for each in DECLARED if not each.startswith("torch>")]
    others.append("setuptools<81")  # Until 2.21, TensorBoard imports pkg_resources.
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", folder / "bin/python"]
    run(*uv, *others, *own.requires)
    # Linking torch is quicker than unpacking it. Outside the environment, pip cannot remove it.
    for top in {file.parts[0] for file in own.files} - {".."}:
        (lent / top).symlink_to(own.locate_file(top))
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "lent.pth").write_text(str(lent))
    return folder / "bin"


def test_the_torch_of_nvidias_containers_is_accepted():
    [versions] = [it.specifier for it in map(Requirement, DECLARED) if it.name == "torch"]
    assert "2.11.0a0+eb65b36914.nv26.2" in versions and "2.10.0" not in versions


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", source)
    [file] = Path("dist").iterdir()
    with zipfile.ZipFile(file) as archive:
        tops = {name.partition("/")[0] for name in archive.namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"profiler"}
    return file


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for args in (["init"], ["add", "."], ["commit", "--message=All"]):
        run(*git, *args)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(
    ("package", "program"), [(wheel, ["fuseprof"]), (git_url, ["python", "-m", "profiler"])]
)
def test_it_runs_from_a_folder_with_scenarios_of_its_own(package, program, bin, tmp_path, request):
    source, elsewhere = tmp_path / "source", tmp_path / "elsewhere"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "traces", "__pycache__"))
    pip = [sys.executable, "-m", "pip", "--python", bin / "python"]
    run(*pip, "uninstall", "--yes", "fuseprof")
    run(*pip, "install", "--no-compile", package(source))
    assert list(bin.parent.glob("lib/*/site-packages/torch")) == []  # pip kept the user's own.
    assert list(bin.parent.glob("lib/*/site-packages/numpy-1.*"))
    shutil.rmtree(source)
    (elsewhere / "scenarios").mkdir(parents=True)
    for name in ("__init__", "conv_add_relu"):
        (elsewhere / f"scenarios/{name}.py").write_text("raise SystemExit('not ours')")

    def fuseprof(*args):
        return run(bin / program[0], *program[1:], *args, cwd=elsewhere)

    cases = json.loads(
        fuseprof("scenario", "conv_add_relu", *TINY, "--processes=1", "--format=json")
    )["cases"]
    assert {case["variant"] for case in cases if case["median_us"]} >= {"eager", "script", "frozen"}
    if package is wheel:
        assert_pages_work(fuseprof, bin, elsewhere)
        assert_page_draws(request.getfixturevalue("page"), elsewhere / "page.html")
    (elsewhere / "serve.py").write_text(SERVER)
    options = "--tune", "--budget=1", "--steps=2", "--out=run", "--format=json"
    served = json.loads(fuseprof("run", *options, "serve.py"))
    assert served["breakdown"] and [it["name"] for it in served["tuning"]["modules"]] == ["net"]
    assert any(it["time_us"] for it in served["tuning"]["modules"][0]["tuning"]["tries"])
    plan = plan_for(torch.nn.Conv2d(2, 2, 3), torch.ones(1, 2, 8, 8))
    (elsewhere / "plan.json").write_text(json.dumps(plan))
    run(bin / "python", "-c", BACKEND, cwd=elsewhere)


def assert_page_draws(page, file):
    page.goto(file.as_uri())
    page.wait_for_selector("body[aria-busy=false]")
    assert page.locator("[data-kind=timeline]:visible .textpoint").count()


def assert_pages_work(fuseprof, bin, elsewhere):
    fuseprof("report", "-o", "page.html")
    assert "script_functional" in (elsewhere / "page.html").read_text()
    plugins = "from tensorboard import default; print(*default.get_dynamic_plugins())"
    assert "FuseprofPlugin" in run(bin / "python", "-c", plugins, cwd=elsewhere)
