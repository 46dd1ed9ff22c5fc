"""A program, run folders and an emitted file from each release keep working, unchanged."""

import json
import subprocess
import sys

import pytest

from tests.support import DATA, cli, cli_json, environment, explained, holds

RELEASED = DATA / "released"
RUNS = sorted(file.parent for file in RELEASED.glob("*/run.json"))


def test_the_released_program_and_its_emitted_file():
    command = [sys.executable, "-B", RELEASED / "program.py"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr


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
