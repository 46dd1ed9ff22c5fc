"""Classic tables, as people save them."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler.errors import InputError
from profiler.runs.classic_reader import read_table
from tests.support import ROOT, cli_json, refused

HEADER = ["N", "tdim", "wdim", "ch", "is_channels_last", "ms"]
PLAIN = "N,tdim,wdim,ch,is_channels_last,ms\n16,100,3,3,1,18.5\n16,512,11,7,0,1204.25\n"
DEPTHWISE = (
    'cudnn,batch_size,in_channels,out_channels,w_h,"kW,_kH",stride,pad,groups,'
    "time_fwd,time_bwd,time_all\n8902,8,32,32,56,3,2,1,32,2.5e-05,0.0001,0.000125\n"
)
# David Berard's A100 results, which are not ours to commit.
PUBLISHED = Path(os.environ.get("FUSEPROF_PUBLIC_TABLES", ROOT.parent / "shared/tables"))


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published tables are absent")
def test_the_published_tables():
    result = cli_json("compare", *sorted(PUBLISHED.glob("*.md"))[:2])
    assert (len(result["rows"]), result["unmatched"]) == (90, [])
    assert round(result["geomean_ratio"], 4) == 1.0036


@given(
    times=st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=5),
    delimiter=st.sampled_from([",", ", ", ";", "\t", " | ", "  "]),
    comma=st.booleans(),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    case=st.sampled_from([str, str.upper, str.lower]),
    title=st.sampled_from(["", "\ufeff", "Results, in ms\n", "torch 2.0.1\n8500\n", "sep=;\n"]),
    order=st.permutations(range(6)),
)
def test_any_dialect_gives_the_same_cases(times, delimiter, comma, newline, case, title, order):
    def spelled(time):
        text = repr(time).replace(".", "," if comma else ".")
        return f'"{text}"' if "," in delimiter else text

    rows = [["16", "100", "3", str(i + 1), str(i % 2), spelled(t)] for i, t in enumerate(times)]
    lines = [delimiter.join(row[i] for i in order) for row in [HEADER, *rows]]
    cases = read_table(title + case(newline.join(lines))).cases
    assert [
        (c.params["channels"], c.params["layout"] != "contiguous", c.median_us) for c in cases
    ] == [(i + 1, bool(i % 2), time * 1e3) for i, time in enumerate(times)]


@given(st.data())
def test_damage_gives_cases_or_a_message(data):
    text = data.draw(st.sampled_from([PLAIN, DEPTHWISE]))
    at = data.draw(st.integers(0, len(text)))
    text = text[:at] + data.draw(st.text('",;|.\n\0-e9x', max_size=3)) + text[at + 1 :]
    try:
        assert all(case.median_us > 0 for case in read_table(text).cases)
    except InputError as error:
        assert 10 < len(str(error)) < 300


def test_what_a_row_means():
    [first, _] = read_table(PLAIN).cases
    assert (first.variant, first.params["depth"], first.params["dtype"]) == (
        "script",
        100,
        "float32",
    )
    for text in (DEPTHWISE, DEPTHWISE.replace('"', ""), DEPTHWISE.replace('"kW,_kH"', "kW, kH")):
        table = read_table("CUDA 12.1\n" + text)
        assert table.cudnn == "8.9.2"
        assert [(c.params["pass"], c.params["stride"], c.median_us) for c in table.cases] == [
            ("forward", 2, 25),
            ("forward_backward", 2, 125),
        ]
    grouped = PLAIN.replace(",", ";").replace("18.5", "18,5").replace("1204.25", "1.204,25")
    assert read_table(grouped) == read_table(PLAIN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a run, a trace or a classic table"),
        (PLAIN.replace("ms", "seconds"), "every column"),
        (PLAIN.partition("\n")[0], "no rows"),
        (PLAIN + "16,100,3", "line 4: it has 3 of 6 columns"),
        (PLAIN + "16,100,3,3,1,19", "lines 2 and 4"),
        (PLAIN.replace(".", ","), "decimal commas"),
        (PLAIN.replace("1204.25", '"1,204"'), "thousands"),
        (PLAIN.replace("18.5", "nan"), "line 2: ms is 'nan'"),
        (PLAIN.replace("18.5", "-1"), "no time"),
        (PLAIN.replace("3,1,18", "3,2,18"), "is_channels_last cannot be 2"),
        (DEPTHWISE.replace("1,32,2.5", "1,1,2.5"), "groups is 1"),
        ("PK\x03\x04", "spreadsheet"),
    ],
)
def test_a_bad_table_names_its_fault(text, cause):
    Path("bad.csv").write_text(text)
    Path("good.csv").write_text(PLAIN)
    message = refused("compare", "good.csv", "bad.csv")
    assert "bad.csv" in message
    assert cause in message


def test_utf_16_and_a_windows_code_page():
    Path("a.txt").write_text(PLAIN.replace(",", "\t"), "utf-16")
    Path("b.csv").write_text("Größe in µs\n" + PLAIN.replace("18.5", "74"), "cp1252")
    assert cli_json("compare", "a.txt", "b.csv")["geomean_ratio"] == pytest.approx(2)
