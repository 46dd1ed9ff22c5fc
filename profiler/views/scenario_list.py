"""The list of scenarios, in each format."""

from collections.abc import Sequence
from typing import Any

from profiler.version import FORMAT_VERSION
from profiler.views.blocks import Block, Column, Heading, Line, Table
from profiler.views.machine import to_csv, to_json

Entries = Sequence[dict[str, Any]]


def scenarios_json(entries: Entries) -> str:
    """Returns the JSON document of `fuseprof list`."""
    return to_json({"format_version": FORMAT_VERSION, "scenarios": entries})


def scenarios_csv(entries: Entries) -> str:
    """Returns one row for each parameter of each scenario."""
    rows = [
        [entry["name"], p["name"], p["type"], p["default"], p["cpu_default"], _grid(p)]
        for entry in entries
        for p in entry["params"]
    ]
    return to_csv(["scenario", "parameter", "type", "default", "cpu_default", "grid"], rows)


def scenarios_page(entries: Entries) -> list[Block]:
    """Returns a table of parameters and a line of variants for each scenario."""
    blocks: list[Block] = []
    for entry in entries:
        params = entry["params"]
        on_cpu = ["" if p["cpu_default"] == p["default"] else str(p["cpu_default"]) for p in params]
        columns = [
            Column("parameter", [p["name"] for p in params], "word"),
            Column("type", [p["type"] for p in params], "text"),
            Column("default", [_usual(p) for p in params], "text"),
            Column("on CPU", on_cpu, "word"),
            Column("--sweep", [_grid(p) for p in params], "text"),
        ]
        variants = map(_variant, entry["variants"])
        blocks += [Heading(entry["name"], entry["summary"]), Table(columns)]
        blocks.append(Line(f"Variants: {', '.join(variants)}", "plain"))
    return blocks


def _variant(variant: dict[str, Any]) -> str:
    words = [variant["name"]]
    if variant["needs_cuda"]:
        words.append("(GPU)")
    if not variant["default"]:
        words.append("(on request)")
    return " ".join(words)


def _usual(parameter: dict[str, Any]) -> str:
    return ", ".join(map(str, parameter["default_grid"] or [parameter["default"]]))


def _grid(parameter: dict[str, Any]) -> str:
    return ", ".join(map(str, parameter["grid"]))
