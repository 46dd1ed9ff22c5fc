"""Each way to install, into an environment outside the checkout that has only torch."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.support import ROOT, TINY

pytestmark = pytest.mark.install


def run(*args, cwd=None):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(args, cwd=cwd, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout


def lend_torch(environment):
    """As the README says, torch comes first. Linking its files is quicker than unpacking them."""
    [packages], torch = environment.glob("lib/*/site-packages"), distribution("torch")
    for top in {file.parts[0] for file in torch.files} - {".."}:
        (packages / top).symlink_to(torch.locate_file(top))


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
def test_it_runs_from_a_folder_with_scenarios_of_its_own(package, program, tmp_path):
    source, bin, elsewhere = tmp_path / "source", tmp_path / "env/bin", tmp_path / "elsewhere"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "traces", "__pycache__"))
    venv.create(bin.parent, symlinks=True)
    lend_torch(bin.parent)
    pip = [sys.executable, "-m", "pip", "--python", bin / "python"]
    run(*pip, "install", "--no-compile", package(source))
    shutil.rmtree(source)
    (elsewhere / "scenarios").mkdir(parents=True)
    for name in ("__init__", "conv_add_relu"):
        (elsewhere / f"scenarios/{name}.py").write_text("raise SystemExit('not ours')")

    def fuseprof(*args):
        return run(bin / program[0], *program[1:], *args, cwd=elsewhere)

    cases = json.loads(fuseprof("scenario", "conv_add_relu", *TINY, "--format=json"))["cases"]
    assert {case["variant"] for case in cases if case["median_us"]} >= {"eager", "script", "frozen"}
    fuseprof("report", "-o", "page.html")
    assert "script_functional" in (elsewhere / "page.html").read_text()
    plugins = "from tensorboard import default; print(*default.get_dynamic_plugins())"
    assert "FuseprofPlugin" in run(bin / "python", "-c", plugins, cwd=elsewhere)
