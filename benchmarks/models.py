"""Are real networks explained rightly? Needs a GPU, torchvision and timm.

Run it as `python -m benchmarks.models [PART…] [--keep DIR]`. It exits with 1 if a check
fails.
"""

import argparse
import gzip
import json
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import profiler
from profiler.explain.ops.convolution import Convolution

TRACE = (
    Path(__file__).parents[1] / "tests/data/recorded/h100_resnet50_train_amp_nchw.pt.trace.json.gz"
)
MODELS = ["resnet50", "mobilenet_v2", "convnext_tiny"]
WAYS = {
    "inference": ["--variants=eager,script,frozen"],
    "compile": ["--variants=compile"],
    "training": ["--variants=eager", "--backward"],
}
# People reported these layers as slow. Each must get one of its findings.
REPORTED = {
    "'Conv3d(3, 1152, (2,16,16), (2,16,16))' --input 4096x3x2x16x16 --dtype bfloat16": {
        "no_tensor_cores"
    },
    "'Conv2d(384, 384, 31, padding=15, groups=384, bias=False)' --input 64x384x256x31 "
    "--dtype float16": {"native_fallback"},
    "'Conv2d(3, 128, 3, 1, 1)' --input 10x3x256x256 --layout channels_last": {"separate_bias"},
    "'Conv1d(768, 768, 31, padding=15, groups=768)' --input 32x768x1000 --dtype float16": {
        "separate_bias"
    },
    "'ConvTranspose1d(64, 32, 4, 2, 1)' --input 1x64x40000": {"host_bound", "layout_transposes"},
}


def measure(out: Path, *arguments: str) -> list[dict[str, Any]]:
    """Runs a fuseprof command on the GPU, and returns its cases."""
    options = ["--device=cuda", "--max-time=0.3", "--format=json", f"--out={out}"]
    command = [sys.executable, "-m", "profiler", *arguments, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    cases: list[dict[str, Any]] = json.loads(done.stdout)["cases"]
    return cases


def check_model(name: str, way: str, runs: Path) -> bool:
    """Device time and fused ops are counted again from the raw trace, with none of fuseprof."""
    out, met = runs / f"{name}-{way}", True
    for case in measure(out, "model", name, "--input=32x3x224x224", *WAYS[way]):
        if case["status"] != "ok":
            print(f"{name} {case['variant']}: {case['reason']}")
            return False
        events = json.loads(gzip.decompress((out / case["trace"]).read_bytes()))["traceEvents"]
        steps = len({e["name"] for e in events if e["name"].startswith("ProfilerStep#")})
        device = sum(
            e["dur"] for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
        )
        rows = {row["name"]: row["total_us"] for row in case["modules"]}
        total = sum(rows.values()) / (device / steps)
        loose = rows.get("(unattributed)", 0) / (device / steps)
        raw = Counter(e["name"] for e in events if e.get("cat") == "cpu_op")
        fusion = case["fusion"]
        for ops in ("relu", "add+relu"):
            ours = [g["in_graph"] for g in fusion["groups"] if g["ops"] == f"conv+{ops}"]
            met &= sum(ours) * steps == raw[f"aten::cudnn_convolution_{ops.replace('+', '_')}"]
        met &= abs(total - 1) <= 0.01 and fusion["agrees"] is not False
        by = Counter[str]()
        for group in fusion["groups"]:
            by[group["by"]] += group["in_trace"]
        print(
            f"{name} {way} {case['variant']}: {len(rows)} rows make {total:.2%} of GPU time, "
            f"{loose:.1%} unattributed; fused {dict(by)}, "
            f"folded {fusion['folded']}, graph agrees with trace: {fusion['agrees']}"
        )
    return met


def check_layers(runs: Path) -> bool:
    """Returns whether each reported layer gets one of the findings that it should."""
    met = True
    for index, (arguments, wanted) in enumerate(REPORTED.items()):
        [case] = measure(
            runs / f"layer-{index}", "layer", *shlex.split(arguments), "--variants=eager"
        )
        codes = [finding["code"] for finding in case["findings"]]
        print(f"{arguments}: {case['median_us']:.0f} µs, {', '.join(codes)}")
        met &= bool(wanted & set(codes))
    return met


def check_rows(runs: Path) -> bool:
    """The main kernel can be expected to match only on the trace's own card, an H100."""
    rows = profiler.read_trace(TRACE, by="conv").to_dict()["rows"]
    met = True
    for index, row in enumerate([row for row in rows if row["pass"] == "forward"][:5]):
        [case] = measure(
            runs / f"row-{index}", *shlex.split(row["command"])[1:], "--variants=eager"
        )
        [conv] = case["convs"]
        same = all(conv[key] == row[key] for key in Convolution.__struct_encode_fields__)
        kernel = conv["main_kernel"] == row["main_kernel"]
        print(
            f"{row['command']}: same convolution {same}; on {case['device_name']}, kernel {kernel}"
        )
        met &= same and (kernel or "H100" not in case["device_name"])
    return met


if __name__ == "__main__":
    parts = {f"{name}-{way}": partial(check_model, name, way) for name in MODELS for way in WAYS}
    parts |= {"layers": partial(check_layers), "rows": partial(check_rows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = [parts[name](options.keep or Path(scratch)) for name in options.parts or parts]
    print("Every check passes." if all(results) else "A check fails.")
    sys.exit(not all(results))
