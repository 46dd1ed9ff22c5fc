"""Timing a case in several processes, and noticing a busy neighbour."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest

from tests.support import by_variant, cli, cli_json, save, scenario_file

QUICK = ["--device=cpu", "--max-time=0.02", "--variants=noted"]


def noting_scenario(on_build=""):
    """Each build adds its process id to ./pids."""
    extra = f"""
        def noted(p, device):
            with open({str(Path("pids").resolve())!r}, "a+") as pids:
                print(os.getpid(), file=pids)
                pids.seek(0)
                count = len(pids.readlines())
            {on_build}
            return using(lambda x: (time.sleep(count * 0.004), x + 1)[1])(p, device)
        variants = {{"noted": Variant(build=noted)}}
        """
    return scenario_file("return x + 1", extra)


def test_a_case_is_timed_in_fresh_processes_and_more_while_they_disagree():
    [case] = cli_json("scenario", noting_scenario(), *QUICK, one_process=False)["cases"]
    assert len(set(Path("pids").read_text().split())) == len(case["process_medians_us"]) == 5
    assert case["median_us"] == median(case["process_medians_us"])
    assert case["steady"] is False
    assert sum("processes disagree" in warning for warning in case["warnings"]) == 1


def test_a_repeat_that_dies_costs_no_figure_and_resume_makes_it_up():
    name = noting_scenario("if count == 2: os.kill(os.getpid(), signal.SIGKILL)")
    [case] = cli_json("scenario", name, *QUICK, "--processes=3", "--out=o")["cases"]
    assert (case["status"], len(case["process_medians_us"])) == ("ok", 2)
    assert any("another process" in warning for warning in case["warnings"])
    [resumed] = cli_json("scenario", "--resume=o")["cases"]
    assert resumed["process_medians_us"][:-1] == case["process_medians_us"]


def test_resume_leaves_a_case_of_an_older_release_as_it_is():
    cli("scenario", noting_scenario(), *QUICK, "--out=o")
    run = cli_json("show", "o")
    del run["job"]["settings"]["processes"], run["cases"][0]["process_medians_us"]
    save(run, "o/run.json")
    [case] = cli_json("scenario", "--resume=o")["cases"]
    assert (case["median_us"], case["process_medians_us"]) == (run["cases"][0]["median_us"], [])


def test_a_tuned_case_is_repeated_from_its_plan():
    layer = "Conv2d(8, 8, 31, padding=15, groups=8)"
    options = ["--tune", "--variants=tuned", "--processes=2", "--device=cpu", "--max-time=0.05"]
    tuned = by_variant(cli_json("layer", layer, "--input=2x8x40x31", *options))["tuned"]
    assert tuned["tuning"]["file"]
    assert len(tuned["process_medians_us"]) == 2


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's run queues")
def test_a_neighbour_on_the_same_core_is_noticed():
    pin = f"os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
    name = scenario_file("return x + 1", pin)
    with subprocess.Popen([sys.executable, "-c", f"import os\n{pin}\nwhile True: pass"]) as busy:
        try:
            run = cli_json("scenario", name, "--device=cpu", "--max-time=0.3", "--variants=eager")
        finally:
            busy.kill()
    [case] = run["cases"]
    assert case["cpu_wait_shares"][0] > 0.1
    assert any("waited for a core" in warning for warning in case["warnings"])
