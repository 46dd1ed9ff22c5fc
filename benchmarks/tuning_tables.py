"""Makes the tuning tables of docs/benchmarks.md from the rows that `benchmarks.tuning` has stored.

Run it as `python -m benchmarks.tuning_tables`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.tuning_cases import CASES

Row = dict[str, Any]

RESULTS = Path(__file__).parent / "results/tuning.jsonl"
PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
_TABLE = re.compile(r"(<!-- tuning: (\w+) -->\n).*?(<!-- end -->)", re.S)
_USUAL = {
    "dynamo",
    "inductor",
    "cuda_graph",
    "cudnn_benchmark",
    "channels_last",
    "contiguous",
    "fold_batch_norm",
}


def read_rows() -> list[Row]:
    """Returns the stored rows."""
    return [*map(json.loads, RESULTS.read_text().splitlines())] if RESULTS.exists() else []


def write_rows(rows: Iterable[Row]) -> None:
    """Stores the last row for each side of each case, in the cases' order."""
    latest = {(row["group"], row["case"], row["input"], row["side"]): row for row in rows}
    order = {(case.group, case.name, case.input): at for at, case in enumerate(CASES)}
    keys = sorted(
        (key for key in latest if key[:3] in order), key=lambda key: (order[key[:3]], key)
    )
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text("".join(f"{json.dumps(latest[key], ensure_ascii=False)}\n" for key in keys))


def table(rows: Iterable[Row]) -> str:
    """Returns one group's table. The gain is over the faster of eager mode and the expert."""
    cases: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        cases[row["case"], row["input"]][row["side"]] = row
    lines, setups = [], set()
    for (name, shape), sides in cases.items():
        if not (tuned := sides.get("tuned")):
            continue
        times = {
            side: row["time_us"] for side, row in sides.items() if row["card"] == tuned["card"]
        }
        rival = min(times.keys() & {"eager", "expert"}, key=times.__getitem__)
        over = "eager" if rival == "eager" else "the expert"
        weights_us = tuned.get("weights_us")
        lines.append(
            {
                "case": f"`{name}`" if "(" in name else name,
                "input": f"{shape}, {tuned['dtype']}" if tuned["group"] == "layers" else shape,
                **{
                    f"{side} µs": f"{times[side]:,.0f}" if side in times else ""
                    for side in ("eager", "expert", "tuned")
                },
                "gain": f"{times[rival] / times['tuned']:.2f}× over {over}",
                "weights": f"{weights_us / times['tuned']:.0%}" if weights_us else "",
                "by": ", ".join(f"`{it}`" for it in tuned["rewrites"] if it not in _USUAL),
            }
        )
        setups.add(f"{tuned['card']}, torch {tuned['torch']}, Triton {tuned['triton']}")
    if not lines:
        return "These cases have no stored results.\n"
    columns = [key for key in lines[0] if any(line[key] for line in lines)]
    body = [columns, ["---"] * len(columns), *([line[key] for key in columns] for line in lines)]
    return (
        "".join(f"| {' | '.join(cells)} |\n" for cells in body)
        + f"\n{'; '.join(sorted(setups))}.\n"
    )


def page_with_tables() -> str:
    """Returns the text of docs/benchmarks.md, with each marked table made anew."""
    rows = read_rows()
    return _TABLE.sub(
        lambda found: f"{found[1]}{table(it for it in rows if it['group'] == found[2])}{found[3]}",
        PAGE.read_text(),
    )


if __name__ == "__main__":
    PAGE.write_text(page_with_tables())
