"""A program, run folders and an emitted file from each release keep working, unchanged."""

import json
import subprocess
import sys

import pytest
import torch

from tests.support import DATA, cli, cli_json, environment, explained, holds

RELEASED = DATA / "released"
RUNS = sorted(file.parent for file in RELEASED.glob("*/run.json"))


@pytest.mark.parametrize("program", ["program.py", "program_2.py"])
def test_a_released_program_and_its_emitted_file(program):
    command = [sys.executable, "-B", RELEASED / program]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr


@pytest.mark.filterwarnings("ignore:This module was tuned by an earlier release")
@pytest.mark.parametrize("kind", ["inference", "training"])
def test_a_saved_module_opens_with_its_weights(kind):
    saved = RELEASED / "saved_modules"
    outputs = torch.load(saved / "saved_outputs.pt")
    module = torch.load(saved / f"saved_{kind}.pt", weights_only=False).eval()
    with torch.no_grad():
        torch.testing.assert_close(module(outputs["x"]), outputs[kind], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: folder.name)
def test_a_released_run_opens_whole(folder):
    stored = json.loads((folder / "run.json").read_text())
    assert holds(cli_json("show", folder), stored)
    for by in ("case", "kernel", "conv", "module", "fusion", "tuning"):
        assert stored["environment"]["torch"] in cli("show", folder, f"--by={by}").stdout
    for case in stored["cases"]:
        assert explained(folder / case["trace"], "--by=op")["rows"]
    result = cli_json("compare", folder, folder, "--fail-above=5")
    assert [row["ratio"] for row in result["rows"]] == [1] * len(stored["cases"])
    cli("report", folder, "-o", "page.html")
