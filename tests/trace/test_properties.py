import gzip
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler.errors import InputError
from profiler.explain.evidence import Evidence
from profiler.explain.findings import find_causes
from profiler.explain.fusion.groups import fused_groups
from profiler.trace.reader import parse_trace
from tests.support import event, load, recorded

pytestmark = pytest.mark.filterwarnings("error")

REAL = gzip.decompress(recorded("conv_transpose1d").read_bytes())
names = st.lists(st.sampled_from(['"', "\\", "}, {", "]", "[", "µ", "\n", "k", '{"ph": "X"']))
kernels = st.lists(st.tuples(names.map("".join), st.integers(0, 10**9)), min_size=1, max_size=25)


def pieces(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
    return [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]


def found(chunks):
    trace = parse_trace(chunks)
    return [(e.name, e.duration) for e in trace.events], trace


@given(kernels, st.sampled_from([None, 2]), st.booleans(), st.booleans(), st.data())
def test_any_split_and_any_cut_give_the_whole_events(kernels, indent, bare, ascii, data):
    text, ends = b"[" if bare else b'{"x": [{}, {}], "traceEvents": [', []
    for index, (name, nanoseconds) in enumerate(kernels):
        item = event("kernel", name, index, nanoseconds / 1000, nested=[{"a": 1}, {"b": 2}])
        text += (b"," if index else b"") + json.dumps(
            item, indent=indent, ensure_ascii=ascii
        ).encode()
        ends.append(len(text))
    text += b"]" if bare else b'], "y": [{}, {}]}'

    events, trace = found(pieces(data, text))
    assert (events, trace.truncated, trace.damaged) == (kernels, False, 0)

    cut = data.draw(st.integers(ends[0], ends[-1]))
    events, trace = found(pieces(data, text[:cut]))
    assert events == kernels[: sum(end <= cut for end in ends)]
    assert (trace.truncated, trace.damaged) == (True, 0)


@given(st.integers(0, len(REAL)), st.data())
def test_any_cut_of_a_real_trace(cut, data):
    whole = REAL[: max(REAL.rfind(b"\n  }", 0, cut), 0)]
    if b'"ph"' not in whole:
        with pytest.raises(InputError):
            parse_trace([REAL[:cut]])
        return
    raw = json.loads(whole + b"}]}")["traceEvents"]
    expected = [round(e["dur"] * 1000) for e in raw if e.get("cat") in ("kernel", "gpu_memset")]
    events, _ = found(pieces(data, REAL[:cut]))
    assert sorted(duration for _, duration in events) == sorted(expected)


junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "[0]", "x", "-1"]),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.sampled_from(["conv_transpose1d", "depthwise_train_n1_c32_h7"]), st.data())
def test_odd_values_never_crash_the_explanation(name, data):
    document = load(recorded(name))
    events = [e for e in document["traceEvents"] if "conv" in e["name"] or e.get("cat") == "kernel"]
    for _ in range(8):
        holder = data.draw(st.sampled_from(events))
        while True:
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            key = data.draw(st.sampled_from([*keys, *["args"] * 8] if "args" in keys else keys))
            if not (isinstance(holder[key], dict | list) and holder[key]):
                break
            holder = holder[key]
        holder[key] = data.draw(junk)
    evidence = Evidence(parse_trace([json.dumps(document).encode()]))
    fused_groups(evidence)
    assert all(finding.message and finding.advice for finding in find_causes(evidence))
    assert sum(row.total_us for row in evidence.convs) <= evidence.device_time_us * 1.000001
