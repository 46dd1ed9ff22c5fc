"""The HTML page, in Chromium with no network."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import (
    DATA,
    HOSTILE,
    SAMPLE,
    by_variant,
    cli,
    cli_json,
    event,
    explained,
    recorded,
    recorded_run,
    refused,
    save,
)

RESNET = recorded("resnet50_train_amp_nchw")
RUN = json.loads((SAMPLE / "run.json").read_text())
NAMES = [*HOSTILE[:3], '<a href="x">link</a>', "{{7*7}} %{x}"]


def visit(page, *args, status=0):
    cli(*args, "-o", "page.html", status=status)
    page.goto(Path("page.html").resolve().as_uri())
    settle(page)


def settle(page):
    page.wait_for_selector("body[aria-busy=false]")


def table(page, title):
    header = page.get_by_role("columnheader", name=title, exact=True)
    return page.locator(".table:visible", has=header).first


def column(table, title):
    index = [text.strip() for text in table.locator("th").all_text_contents()].index(title)
    return table.locator(f"tbody tr:not([hidden]) td:nth-child({index + 1})").all_text_contents()


def micros(text):
    figure, unit = text.lstrip("~").split()
    return float(figure) * {"µs": 1, "ms": 1e3, "s": 1e6}[unit]


def span(chart):
    return chart.evaluate("it => it.layout.xaxis.range[1] - it.layout.xaxis.range[0]")


def zoom(page, start, end):
    """Drags across the timeline, and returns it."""
    chart = page.locator("[data-kind=timeline]:visible .chart")
    chart.scroll_into_view_if_needed()
    whole, box = span(chart), chart.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 40, steps=3)
    page.mouse.up()
    until(chart, f"it.layout.xaxis.range[1] < {0.9 * whole}")
    assert span(chart) == pytest.approx((end - start) * whole, rel=0.1)
    return chart


def until(chart, condition):
    chart.page.wait_for_function(f"it => {condition}", arg=chart.element_handle())


def test_a_gpu_run(page):
    visit(page, "report", SAMPLE)
    sections = page.locator("h2").all_text_contents()
    assert sections == ["Findings", "Variants", "Kernels and timeline", "Roofline", "Fusion"]
    assert "47% of GPU time" in page.locator(".finding").first.inner_text()
    assert page.locator("#variants .errorbar").count() == len(RUN["cases"])
    assert page.locator("#roofline .point").count() == 5
    assert "3,350 GB/s, 495 TFLOP/s" in page.locator("#roofline .legend").text_content()

    page.get_by_role("cell", name="script_functional").first.click()
    page.wait_for_selector("[data-panel='4'] .main-svg")
    kernels, rows = table(page, "kernel"), by_variant(RUN)["script_functional"]["kernels"]
    assert kernels.locator("td small").all_text_contents() == [
        row["name"] for row in rows if row["name"] != row["label"]
    ]
    totals = [row["total_us"] for row in rows]
    assert [*map(micros, column(kernels, "total"))] == pytest.approx(totals, rel=0.005)

    chart = page.locator("[data-kind=timeline]:visible .chart")
    whole = span(chart)
    assert whole * 1e3 > sum(totals)  # one step, in ms
    assert whole * 1e3 < 2 * sum(totals)
    zoom(page, 0.3, 0.5)
    labels = chart.evaluate("it => it.data.at(-1)")
    rows = dict(zip(labels["text"], labels["y"], strict=True))
    assert rows["cudnn_convolution"] == rows["NCHW → NHWC"] - 1
    page.clock.set_fixed_time("2100-01-01")  # Plotly times the two clicks, even on a busy machine.
    chart.locator(".nsewdrag").dblclick(force=True)
    until(chart, f"it.layout.xaxis.range[1] == {whole} && it.layout.xaxis.range[0] == 0")

    backgrounds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        until(chart, f"it.querySelector('.main-svg').style.background == '{backgrounds[-1]}'")
    assert backgrounds[0] != backgrounds[1]


def test_a_resnet_trace(page):
    visit(page, "report", RESNET)
    assert page.locator("h1").inner_text().strip() == RESNET.name
    assert str(DATA) not in Path("page.html").read_text()
    kernels, rows = table(page, "kernel"), explained(RESNET)["rows"]
    assert column(kernels, "calls") == [f"{row['calls']:,}" for row in rows]
    for descending in (True, False):
        kernels.get_by_role("button", name="total").click()
        totals = [*map(micros, column(kernels, "total"))]
        assert totals == sorted(totals, reverse=descending)
        assert max(totals) > 1000 > min(totals)  # so the units had to be read
    kernels.get_by_role("searchbox").fill("cudnn NCHWTONHWC")
    assert column(kernels, "calls") == ["312"]
    convs = table(page, "input ∗ weight")
    assert page.locator("#roofline .point").count() == len(column(convs, "calls")) == 46
    convs.get_by_role("searchbox").fill("64x3x7x7")
    assert len(column(convs, "calls")) == 2
    convs.get_by_role("searchbox").fill("224 * 64x3x7x7")
    assert len(column(convs, "calls")) == 2
    convs.get_by_role("searchbox").fill("9x9")
    assert convs.get_by_role("status").inner_text() == "No row has “9x9”."
    assert "ConvolutionBack" in zoom(page, 0.3, 0.312).text_content()


def test_a_sweep(page):
    visit(page, "report", recorded_run("grid"))
    heat = page.locator(".heat td[style]")
    assert heat.count() == 90
    assert page.locator(".heat td[style='--heat:100%']").all_text_contents() == ["!1.01 s"]
    cases = table(page, "GPU time")
    cases.scroll_into_view_if_needed()
    for _ in range(2):
        cases.get_by_role("button", name="median").click()
    assert column(cases, "median")[0].lstrip("~") == "3.39 ms"
    cases.locator("tbody tr").first.click()  # whose panel is still packed
    page.wait_for_function("document.querySelectorAll('[data-panel]').length == 2")
    assert page.locator("#case option:checked").inner_text().startswith("size=100 kernel=3")
    assert "16×" in column(table(page, "input ∗ weight"), "input ∗ weight")[0]
    assert "its trace is not in the run folder" in page.locator("[data-panel]:visible").inner_text()


def test_a_small_sweep_leads_from_its_heat_map_and_its_bars_to_a_case(page):
    cases = [
        case
        | {"params": case["params"] | {"kernel": kernel}, "median_us": kernel * 1000 + index * lead}
        for kernel, lead in ((3, 100), (5, 100), (7, 1))  # The last lead is within the noise.
        for index, case in enumerate(RUN["cases"][:2])
    ]
    cases[0] |= {"status": "failed", "reason": "it crashed", "median_us": None}
    visit(page, "report", save(RUN | {"cases": cases}))
    assert "Of 6 cases, 1 failed" in page.locator("header").inner_text()
    assert page.locator(".heat .across").inner_text() == "variant"

    def shown():
        settle(page)
        return page.locator("#case option:checked").inner_text()

    assert shown() == "script kernel=7"  # The verdict names it, as the slowest.
    page.locator(".heat tr").last.locator("td").nth(1).click()
    assert shown() == "eager kernel=7"
    assert page.locator("[data-panel='4']").is_visible()
    page.locator("#cases .bars .point").nth(1).click(force=True)
    page.wait_for_selector("[data-panel='2']:visible")
    assert shown() == "eager kernel=5"
    marked = page.locator(".cases tr", has_text="fastest")
    assert marked.evaluate_all("rows => rows.map(row => row.dataset.case)") == ["2"]


def test_a_run_names_a_tie_and_hides_no_finding_or_kernel(page):
    visit(page, "report", SAMPLE)
    tie = "cuda_graph is within the noise of script_functional"
    assert tie in page.locator("header").inner_text()
    assert page.get_by_text("★").count() == 0
    findings = page.locator("#findings").inner_text()
    for case in RUN["cases"]:
        assert all(f"{case['variant']}: {each['message']}" in findings for each in case["findings"])
    [row] = RUN["cases"][0]["convs"]
    [per_call] = column(table(page, "per call"), "per call")
    assert micros(per_call) == pytest.approx(row["total_us"] / row["calls"], rel=0.01)


def test_only_a_variant_that_does_the_same_work_is_the_fastest(page):
    eager, script, frozen = RUN["cases"][:3]
    finding = {"code": "unequal_work", "message": "Less.", "cost_us": None, "advice": "Mend it."}
    lighter = [row | {"flops": row["flops"] // 4} for row in script["convs"]]
    script = script | {"median_us": 500, "findings": [finding], "convs": lighter}
    visit(page, "report", save(RUN | {"cases": [eager, script, frozen | {"median_us": 1000}]}))
    header = page.locator("header").inner_text()
    assert ("Fastest: frozen," in header, "Use frozen" in header) == (True, True)
    assert page.locator(".cases tr", has_text="★").get_attribute("data-case") == "2"


def test_each_of_several_hovers_has_its_box_under_its_row(page):
    visit(page, "report", SAMPLE)
    figure = page.locator("[data-kind=timeline]:visible")
    area, tooltip = figure.locator(".nsewdrag"), figure.get_by_role("tooltip")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    bottom = box["y"] + box["height"]
    for share in (0.3, 0.5, 0.1, 0.4, 0.2):
        x = box["x"] + share * box["width"]
        page.mouse.move(x, bottom - 14, steps=4)
        until(figure, f"Math.abs(it.querySelector('.tooltip').getBoundingClientRect().x - {x}) < 9")
        shown = tooltip.bounding_box()
        assert shown["y"] == pytest.approx(bottom, abs=1)
        assert re.search(r"\d µs", tooltip.inner_text())
        assert (
            tooltip.evaluate("it => getComputedStyle(it).backgroundColor") == "rgb(244, 246, 249)"
        )
    page.mouse.move(0, 0)
    tooltip.wait_for(state="hidden")


def test_after_back_the_picker_and_the_kernels_are_of_one_case(page):
    visit(page, "report", SAMPLE)
    page.select_option("#case", "2")
    page.locator("[data-panel='2'] input").first.fill("no such kernel")
    Path("other.html").write_text("<link rel=icon href=data:,>Another page")
    page.goto(Path("other.html").resolve().as_uri())
    page.go_back()
    page.wait_for_selector("[data-panel='2']:visible .main-svg")
    assert page.input_value("#case") == "2"
    assert page.locator("[data-panel]:visible").count() == 1
    page.locator("[data-panel='2']").get_by_text("No row has “no such kernel”.").wait_for()


def test_a_timeline_starts_with_the_wait_for_the_loader(page):
    trace = DATA / "loops/slow_loader.pt.trace.json.gz"
    visit(page, "report", trace)
    chart = page.locator("[data-kind=timeline] .chart")
    labels = chart.evaluate("it => it.data.at(-1)")
    drawn = [*zip(labels["x"], labels["y"], labels["text"], strict=True)]
    start_ms, row, text = min(drawn)
    assert (start_ms < 1, row, text.startswith("enumerate(DataLoader)#")) == (True, 0, True)
    assert span(chart) > 41
    chart.scroll_into_view_if_needed()
    box = chart.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 13)
    assert re.search(r"DataLoader.*\s3\d(\.\d)? ms", page.get_by_role("tooltip").inner_text())


def test_a_sweeps_findings_agree_with_its_verdict(page):
    visit(page, "report", run := recorded_run("grid"))
    costs = {}
    for case in json.loads(run.read_text())["cases"]:
        for each in case["findings"]:
            costs[each["code"]] = max(costs.get(each["code"], 0), each["cost_us"])
    ranked = sorted(costs, key=lambda code: -costs[code])
    assert page.locator("#findings .finding b").all_text_contents() == ranked
    verdict = page.locator(".verdict").inner_text()
    for code, text in zip(ranked[:3], page.locator("#findings .finding").all(), strict=False):
        [stake] = re.findall(r"At stake: ([\d.]+ \w+)", text.inner_text())
        assert f"({code}): up to {stake}" in verdict
    # The command can be pasted, and it shows the case that the page opens on.
    command = shlex.split(page.locator(".verdict code").inner_text())
    [case] = cli_json(*command[1:])["cases"]
    picked = page.locator("#case option:checked").inner_text().split()
    assert {f"{name}={value}" for name, value in case["params"].items()} >= set(picked)


def test_a_loops_page_opens_on_the_slowest_rank_and_names_no_folder(page):
    folder = DATA / "released/h200_lightning_script"
    run = json.loads((folder / "run.json").read_text())
    cases = [run["cases"][0] | {"params": {"rank": rank}} for rank in range(3)]
    visit(page, "report", save(run | {"cases": cases, "slowest_rank": 2}))
    assert page.locator("#case option:checked").inner_text() == "rank=2"
    visit(page, "report", folder)
    assert not re.search(f"RUN|{re.escape(str(DATA))}", page.locator("body").inner_text())


def test_a_roofline_of_one_point_has_a_scale(page):
    [case] = RUN["cases"][:1]
    rows = [
        row | {"peak_gbps": None, "peak_tflops": None, "tflops": 0.033} for row in case["convs"]
    ]
    visit(page, "report", save(RUN | {"cases": [case | {"convs": rows}]}))
    assert page.locator("#roofline .ytick").all_text_contents() == ["0.02", "0.05", "0.1"]


def test_two_traces_rows_are_named_by_their_work(page):
    traces = [recorded(f"chain_script_c8_h244_k3_{layout}") for layout in ("nchw", "nhwc")]
    visit(page, "compare", *traces)
    assert "16×8×244×244 ∗ 8×8×3×3, pad 1, forward" in column(table(page, "B − A"), "one call of")
    assert not re.search("(conv|pass|op)=", Path("page.html").read_text().partition("<footer")[0])


def test_tuning_and_a_comparison(page):
    visit(page, "report", recorded_run("tuned"))
    assert "2.72× as fast" in page.locator("#tuning").inner_text()
    assert len(column(table(page, "try"), "outcome")) == 48

    runs = [recorded_run(name) for name in ("sample", "deeper")]
    visit(page, "compare", *runs, "--fail-above=5", status=1)
    assert "The gate fails" in page.locator("header").inner_text()
    assert column(table(page, "verdict"), "verdict").count("slower!") == 17
    assert page.locator("#cases .point").count() == 18
    assert column(table(page, "B − A"), "kernel")


@pytest.mark.parametrize("copies", [1, 7])  # 35 cases are packed
def test_names_stay_text(page, copies):
    shutil.copytree(SAMPLE, "run")
    events = [event("kernel", name, 10 * index, 10) for index, name in enumerate(NAMES)]
    trace = save(events, "run/odd.json")
    run = json.loads(json.dumps(RUN)) | {"scenario": NAMES[0], "notes": NAMES}
    [case] = run["cases"][:1]
    for row, name in zip(case["kernels"], NAMES, strict=True):
        row["name"] = row["label"] = name
    case["findings"][0] |= {"code": NAMES[0], "advice": NAMES[0]}
    run["cases"] = [
        case | {"variant": name, "params": {NAMES[0]: f"{NAMES[0]}{n}"}, "trace": trace.name}
        for name in NAMES
        for n in range(copies)
    ]
    save(run, "run/run.json")

    views = [["report", "run"], ["report", trace], ["compare", "run", "run"]]
    for args in views[: 3 if copies == 1 else 1]:
        visit(page, *args)
        if args == views[0]:
            page.select_option("#case", "1")
            page.wait_for_selector("[data-panel='1'] .main-svg")
            assert NAMES[0] in page.title()
        if args[0] == "report":
            assert column(table(page, "kernel"), "kernel") in (NAMES, sorted(NAMES))
            drawn = page.locator("[data-kind=timeline]:visible .textpoint").all_text_contents()
            assert set(NAMES[1:]) <= set(drawn)
            assert drawn[0].startswith("</script><img")
        assert all(name in page.locator("main").text_content() for name in NAMES)
        assert page.locator("img, main a[href], svg a").count() == 0


def test_a_page_without_its_traces_or_without_cases():
    shutil.copytree(SAMPLE, "run")
    Path("run", RUN["cases"][0]["trace"]).write_text("{")
    cli("report", "run", "--variants=eager", "-o", "made/a.html")
    assert "No timeline: 001-eager" in Path("made/a.html").read_text()
    cli("report", save(RUN | {"cases": [], "complete": False}), "-o", "b.html")
    assert "interrupted after 0" in Path("b.html").read_text()


def test_a_long_step_is_cut_and_says_so():
    ops = [event("cpu_op", f"op{index % 7}", index, 0.5) for index in range(50_000)]
    cli("report", save(ops), "-o", "a.html")
    text = Path("a.html").read_text()
    assert "Only the first 40.0 ms" in text
    [data] = re.findall('"timeline">\\s*<script type="application/json">(.*?)</script>', text)
    assert len(json.loads(data)["tracks"][0][1]) == 40_000


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([SAMPLE, "-o", "keep.json"], "ends in .html"),
        ([SAMPLE, "-o", "keep.json/a.html"], "Cannot write"),
        (["nowhere", "-o", "keep.html"], "Cannot read"),
        (["keep.json", "-o", "keep.html"], "not a run or a trace"),
        ([SAMPLE, "--steps=1", "-o", "keep.html"], "for a trace"),
        ([RESNET, "--variants=eager", "-o", "keep.html"], "cases of a run"),
        ([RESNET, "--steps=1", "-o", "keep.html"], "no profiler steps"),
    ],
)
def test_bad_input_costs_no_file(args, message):
    kept = [Path("keep.html"), Path("keep.json")]
    for file in kept:
        file.write_text("mine")
    assert message in refused("report", *args)
    assert [file.read_text() for file in sorted(Path().iterdir())] == ["mine", "mine"]


def test_the_memory_is_stacked_under_the_timeline_and_a_click_shows_its_owners(page):
    visit(page, "report", DATA / "memory/steady.pt.trace.json.gz")
    memory = page.locator("[data-kind=timeline] + [data-kind=memory] .chart")
    *areas, peak = memory.evaluate("it => it.data.map(({ name, y }) => ({ name, y }))")
    assert {"parameters", "gradients", "activations"} <= {area["name"] for area in areas}
    highest = max(map(sum, zip(*(area["y"] for area in areas), strict=True)))
    assert highest == pytest.approx(985.680384) == peak["y"][0]
    timeline = zoom(page, 0.2, 0.6)
    assert span(memory) == pytest.approx(span(timeline))
    plots = [it.locator(".nsewdrag").bounding_box() for it in (timeline, memory)]
    assert [plots[0][key] for key in ("x", "width")] == [plots[1][key] for key in ("x", "width")]

    owners = page.get_by_role("columnheader", name="allocations")
    assert not owners.is_visible()
    memory.locator(".nsewdrag").click(force=True)
    assert column(table(page, "allocations"), "size")[0] == "305 MB"


def test_a_convolutions_row_leads_to_its_kernels_and_its_spans(page):
    visit(page, "report", RESNET)
    convs, chart = table(page, "input ∗ weight"), page.locator("[data-kind=timeline] .chart")
    row, whole = convs.locator("tr", has_text="3×224×224").filter(has_text="forward"), span(chart)
    row.click()
    picked = page.get_by_role("region", name="The picked row")
    until(chart, "it.layout.shapes?.length > 0")
    [stem] = [
        it
        for it in explained(RESNET, "--by=conv")["rows"]
        if it["input"][1] == 3 and it["pass"] == "forward"
    ]
    assert stem["main_kernel"][:100] in picked.locator("tbody").text_content()
    kernels_us = sum(map(micros, column(picked, "total")))
    assert kernels_us == pytest.approx(stem["total_us"], rel=0.005)
    # The view runs from the layer's span in the first of the two steps to that in the second.
    assert 0.4 * whole < span(chart) < 0.7 * whole
    page.wait_for_function(
        "it => it.getBoundingClientRect().top < 200", arg=picked.element_handle()
    )

    picked.get_by_role("button", name="Show everything").click()
    until(chart, "!it.layout.shapes?.length")
    assert span(chart) == whole and not picked.is_visible()


def test_a_modules_row_leads_to_the_kernels_of_all_inside_it(page):
    events = []
    for number, path in enumerate(["a.x", f"a.{NAMES[0]}", "ab"], 1):
        events += [
            event("user_annotation", f"module: {path} (Net)", 100 * number, 50),
            event("cpu_op", "aten::mul", 100 * number + 1, 20),
            event("cuda_runtime", "cudaLaunchKernel", 100 * number + 2, 5, correlation=number),
            event("kernel", NAMES[number - 1], 100 * number + 9, 30, 0, 7, correlation=number),
        ]
    visit(page, "report", save(events))
    table(page, "module").locator("tr[data-module=a]").press("Enter")
    picked = page.get_by_role("region", name="The picked row")
    picked.wait_for()
    first, second = column(picked, "kernel")
    assert NAMES[0] in first and NAMES[1] in second
    assert page.locator("img").count() == 0
