"""A real TensorBoard on loopback, with our tab and torch-tb-profiler's."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from profiler.runs.folder import lock_folder, trace_name
from tests.support import (
    HOSTILE,
    SAMPLE,
    TINY,
    cli_json,
    command,
    environment,
    event,
    explained,
    recorded,
    refused,
    save,
    wait_until,
)

RUN = json.loads((SAMPLE / "run.json").read_text())
ODD = "<img src=x onerror=alert(1)> &#?%.json"
REPORT = "plugin/fuseprof/report"
_OPENER = build_opener(ProxyHandler({}))


@contextmanager
def served(*args):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(args, env=environment(), **output) as server:
        try:
            said = ""
            while not (found := re.search(r"http://127\.0\.0\.1:\d+/\S*", said)):
                line = server.stdout.readline()
                assert line, said
                said += line
            yield found[0], said
        finally:
            server.terminate()


def get(address, route, **query):
    url = f"{address.partition('#')[0]}data/{route}?{urlencode(query)}"
    try:
        with _OPENER.open(url, timeout=60) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def get_json(address, route, **query):
    status, text = get(address, route, **query)
    assert status == 200, text
    return json.loads(text)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("board")
    logs, outside = root / "logs", root / "logs-outside"
    for folder in (logs / "sample", outside):
        shutil.copytree(SAMPLE, folder)
    save([event("kernel", "k", 0, 1)], logs / "sample/beside.json")
    (logs / "theirs").mkdir()
    shutil.copy(recorded("conv_transpose1d"), logs / "theirs/worker0.json.gz")
    save([event("kernel", HOSTILE[0], 0, 1)], logs / ODD)
    save({"learning_rate": 0.1}, logs / "config.json")
    (logs / "damaged.json").write_text('{"traceEvents": [')

    secret = save([event("kernel", "secret_kernel", 0, 1)], outside / "secret.json")
    (logs / "link.json").symlink_to(secret)
    (logs / "linked").mkdir()
    (logs / "linked/run.json").symlink_to(outside / "run.json")
    (logs / "leaky").mkdir()
    (logs / "leaky/inner.json").symlink_to(secret)
    traces = ["inner.json", "../../logs-outside/secret.json", str(secret)]
    cases = [case | {"trace": trace} for case, trace in zip(RUN["cases"], traces, strict=False)]
    save(RUN | {"cases": cases}, logs / "leaky/run.json")
    return logs


@pytest.fixture(scope="module")
def board(logs):
    with served(*command("board", logs, "--port=0")) as (address, _):
        yield address


def test_the_tab_shows_a_runs_kernels_and_anyones_trace(board, page):
    page.goto(board)
    tab = page.frame_locator("iframe[src*=fuseprof]")
    report = tab.frame_locator("iframe")
    tab.get_by_label("Run or trace").select_option(label="sample")
    report.locator("option", has_text="cudnn_fused").wait_for(state="attached")
    report.locator("body[aria-busy=false]").wait_for()
    names = report.locator("[data-panel='0'] .table").first.locator("small").all_text_contents()
    assert names == [row["name"] for row in RUN["cases"][0]["kernels"]]

    tab.get_by_label("Run or trace").select_option(label=ODD)
    report.get_by_role("cell", name=HOSTILE[0]).wait_for()
    report.locator("body[aria-busy=false]").wait_for()
    assert tab.locator("img").count() == report.locator("img").count() == 0


def test_two_traces_are_compared_at_an_address_of_their_own(board, page):
    from playwright.sync_api import expect

    tab = page.frame_locator("iframe[src*=fuseprof]")
    heading, trace = tab.frame_locator("iframe").locator("h1"), "theirs/worker0.json.gz"
    page.goto(f"{board}&run=theirs%2Fworker0.json.gz")
    expect(heading).to_contain_text("worker0", timeout=60_000)
    tab.get_by_label("Compare with").select_option(trace)
    expect(heading).to_contain_text("B ÷ A = 1.0000", timeout=60_000)
    assert page.url.endswith("&against=theirs%2Fworker0.json.gz")
    page.reload()
    expect(tab.get_by_label("Compare with")).to_have_value(trace, timeout=60_000)
    expect(heading).to_contain_text("B ÷ A = 1.0000", timeout=60_000)
    page.go_back()
    expect(heading).to_contain_text("worker0", timeout=60_000)


def test_a_comparison_reads_only_what_is_listed(board):
    status, text = get(board, REPORT, path="sample/run.json", against="leaky/run.json")
    assert status == 200 and "B ÷ A = 1.0000" in text
    assert get(board, REPORT, path="sample/run.json", against="link.json")[0] == 404
    status, text = get(board, REPORT, path="sample/beside.json", against="leaky/run.json")
    assert (status, "has no kernels" in text) == (422, True)


def test_the_address_holds_the_run_through_reload_back_and_a_bookmark(board, page):
    from playwright.sync_api import expect

    tab = page.frame_locator("iframe[src*=fuseprof]")
    report = tab.frame_locator("iframe")

    def shows(path, title):
        expect(tab.get_by_label("Run or trace")).to_have_value(path, timeout=60_000)
        expect(report.locator("h1")).to_contain_text(title, timeout=60_000)

    page.goto(f"{board}&run=sample%2Frun.json")
    shows("sample/run.json", "conv_add_relu")
    report.get_by_role("link", name="Roofline").click()
    tab.get_by_label("Run or trace").select_option(label=ODD)
    shows(ODD, ODD)
    page.go_back()
    shows("sample/run.json", "conv_add_relu")
    page.go_forward()
    shows(ODD, ODD)
    page.reload()
    shows(ODD, ODD)

    page.route("**/fuseprof/entries", lambda route: route.fulfill(body="A proxy's own page."))
    tab.get_by_role("button", name="Refresh").click()
    expect(tab.get_by_role("status")).to_contain_text("Cannot list the runs")
    page.unroute_all()
    page.evaluate("location.hash = '#fuseprof&run=gone.json'")
    expect(tab.get_by_role("status")).to_have_text("The log folder has no gone.json.")


def test_the_bare_address_opens_our_tab(board, page):
    page.goto(board.partition("#")[0])
    page.frame_locator("iframe[src*=fuseprof]").get_by_label("Run or trace").wait_for()


def test_refresh_shows_what_has_arrived_and_keeps_the_case(board, logs, page):
    from playwright.sync_api import expect

    (folder := logs / "arriving").mkdir()
    try:
        shutil.copy(SAMPLE / "run.json", folder)
        page.goto(f"{board}&run=arriving%2Frun.json")
        tab = page.frame_locator("iframe[src*=fuseprof]")
        report = tab.frame_locator("iframe")
        report.locator("#case").select_option(label="frozen")
        expect(report.locator("[data-panel]:visible")).to_contain_text("No timeline")
        shutil.copytree(SAMPLE, folder, dirs_exist_ok=True, ignore=lambda *_: ["run.json"])
        (folder / "rank1.pt.trace.json.gz").write_bytes(b"\x1f\x8b is all that arrived")
        (folder / "empty.json").touch()
        tab.get_by_role("button", name="Refresh").click()
        report.locator("[data-panel='2']:visible [data-kind=timeline] .main-svg").first.wait_for()
        expect(report.locator("#case")).to_have_value("2")
        expect(tab.locator("header")).to_contain_text("2 unreadable files")
        status, text = get(board, REPORT, path="arriving/rank1.pt.trace.json.gz")
        assert (status, "gzip" in text) == (422, True)
    finally:
        shutil.rmtree(folder)


def test_a_live_run_is_not_called_interrupted(board, logs):
    (folder := logs / "live").mkdir()
    save(RUN | {"complete": False, "cases": RUN["cases"][:1]}, folder / "run.json")
    try:
        with lock_folder(folder):
            assert "still being measured" in get(board, REPORT, path="live/run.json")[1]
        assert "was interrupted" in get(board, REPORT, path="live/run.json")[1]
    finally:
        shutil.rmtree(folder)


def test_nothing_outside_the_log_folder_is_served(board, logs):
    entries = get_json(board, "plugin/fuseprof/entries")
    assert {entry["path"]: entry["kind"] for entry in entries} == {
        **dict.fromkeys(["sample/run.json", "leaky/run.json"], "run"),
        **dict.fromkeys([ODD, "damaged.json", "theirs/worker0.json.gz"], "trace"),
        "sample/beside.json": "trace",
    }
    secret = logs.parent / "logs-outside/secret.json"
    paths = [secret, "../logs-outside/secret.json", "link.json", "linked/run.json", "config.json"]
    for path in [*paths, "sample/../../logs-outside/run.json", "", "\0"]:
        assert get(board, "plugin/fuseprof/report", path=path)[0] == 404
    status, text = get(board, "plugin/fuseprof/report", path="leaky/run.json")
    assert (status, text.count("No timeline"), "secret_kernel" in text) == (200, 3, False)
    status, text = get(board, "plugin/fuseprof/report", path="damaged.json")
    assert (status, "Export the trace again" in text) == (422, True)


def test_torch_tb_profiler_has_our_figures(board):
    def theirs(route, worker, **query):
        return get_json(
            board,
            f"plugin/pytorch_profiler/{route}",
            run="sample",
            worker=worker,
            span="default",
            **query,
        )

    wait_until(lambda: "sample" in get_json(board, "plugin/pytorch_profiler/runs")["runs"])
    for case in RUN["cases"]:
        worker, ours = case["trace"].partition(".")[0], explained(SAMPLE / case["trace"], "--by=op")
        assert [int(row[0]) for row in theirs("overview", worker)["steps"]["rows"]] == ours["steps"]

        kernels = theirs("kernel/table", worker, group_by="Kernel")["data"]["rows"]
        steps, rows = len(ours["steps"]), {row["name"]: row for row in case["kernels"]}
        assert {row[0]: row[2] for row in kernels} == {
            k: v["calls"] * steps for k, v in rows.items()
        }
        assert {row[0]: row[3] for row in kernels} == pytest.approx(
            {name: row["total_us"] * steps for name, row in rows.items()}, abs=0.51
        )  # it rounds to microseconds
        ops = theirs("operation/table", worker, group_by="Operation")["data"]
        times = {op["name"]: op["device_self_duration"] for op in ops if op["device_self_duration"]}
        assert times == pytest.approx(
            {
                row["name"]: row["total_us"]
                for row in ours["rows"]
                if row["name"] != "(unattributed)"
            },
            abs=0.55,
        )
        assert times or case["variant"] == "cuda_graph"


@pytest.mark.gpu
def test_a_new_trace_has_the_names_that_torch_tb_profiler_knows():
    [case] = cli_json("scenario", "conv_add_relu", *TINY, "--variants=script", "--out=o")["cases"]
    events = json.loads(gzip.decompress(Path("o", case["trace"]).read_bytes()))["traceEvents"]
    categories = {each.get("cat") for each in events}
    assert {"runtime", "kernel"} <= categories
    assert not categories & {"cuda_runtime", "cuda_driver", "gpu_user_annotation"}


def test_plain_tensorboard_has_the_tab(logs):
    options = [f"--logdir={logs}", "--host=127.0.0.1", "--port=0", "--load_fast=false"]
    with served(sys.executable, "-m", "tensorboard.main", *options) as (address, _):
        listing = get_json(address, "plugins_listing")
        assert next(name for name in listing if listing[name]["enabled"]) == "fuseprof"
        assert "dgrad" in get(address, "plugin/fuseprof/report", path="theirs/worker0.json.gz")[1]


def test_too_many_traces_for_torch_tb_profiler_and_bad_input(board):
    Path("many").mkdir()
    assert "no run or trace" in refused("board", "many")
    for index in range(33):
        save([event("kernel", "k", 0, 1)], f"many/{index}.pt.trace.json")
    with served(*command("board", "many", "--port=0")) as (address, said):
        assert "left out" in said
        assert "pytorch_profiler" not in get_json(address, "plugins_listing")
    assert "--port" in refused("board", "many", f"--port={re.search(r':([0-9]+)/', board)[1]}")


def test_a_large_run_keeps_its_traces_from_torch_tb_profiler():
    from torch_tb_profiler.utils import is_chrome_trace_file

    listed = [is_chrome_trace_file(trace_name(0, HOSTILE[0], cases)) for cases in (32, 33)]
    assert [*map(bool, listed)] == [True, False]
