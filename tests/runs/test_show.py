import csv
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support import SAMPLE, by_variant, cli, cli_json, explained, holds, recorded, refused

RUN = json.loads((SAMPLE / "run.json").read_text())


def test_the_sample_opens_whole_and_agrees_with_its_traces():
    assert holds(cli_json("show", SAMPLE), RUN)
    for case in RUN["cases"]:
        report = explained(SAMPLE / case["trace"])
        assert report["device_time_us"] == pytest.approx(3 * case["device_time_us"])
        assert report["fused"] == case["fused"]


def test_the_latest_run_is_the_default_and_the_sample_the_last_resort():
    assert "no run in traces" in refused("show")
    shutil.copytree(SAMPLE, "traces/samples/one")
    assert "cuDNN" in cli("show").stdout
    for age, name in enumerate(["a_new", "b_old"]):
        Path("traces", name).mkdir()
        Path("traces", name, "run.json").write_text(json.dumps(RUN | {"scenario": name}))
        os.utime(Path("traces", name, "run.json"), (100 - age, 100 - age))
    assert cli_json("show")["scenario"] == "a_new"


def test_picking_cases():
    assert list(by_variant(cli_json("show", SAMPLE, "--variants=frozen", "--set=kernel=3"))) == [
        "frozen"
    ]
    assert "No case" in refused("show", SAMPLE, "--set=kernel=5")
    assert "Did you mean 'frozen'" in refused("show", SAMPLE, "--variants=frozn")


def test_csv_and_markdown_hold_every_row_and_full_names():
    def rows(*args):
        return list(csv.DictReader(cli("show", SAMPLE, "--format=csv", *args).stdout.splitlines()))

    assert [float(row["median_us"]) for row in rows()] == [c["median_us"] for c in RUN["cases"]]
    assert rows()[2]["fused"] == "conv+add+relu (cuDNN)"
    names = [kernel["name"] for case in RUN["cases"] for kernel in case["kernels"]]
    assert [row["name"] for row in rows("--by=kernel")] == names
    assert {row["input"] for row in rows("--by=conv")} == {"16x8x244x244"}
    assert names[0] in cli("show", SAMPLE, "--format=markdown").stdout.replace("\\", "")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not a run"),
        (json.dumps(RUN)[:500], "not a run"),
        (json.dumps(RUN | {"cases": [{}]}), "not a run"),
        (json.dumps({"format_version": 99}), "Upgrade"),
    ],
    ids=["empty", "cut", "bad case", "newer"],
)
def test_bad_runs(content, cause):
    Path("run.json").write_text(content)
    assert cause in refused("show", ".")


def test_a_trace_is_sent_to_the_right_command():
    assert "fuseprof trace" in refused("show", recorded("algo_fft"))
    assert "fuseprof show" in refused("trace", SAMPLE / "run.json")
