import re
from pathlib import Path

from tests.support import ROOT, cli_json


def test_the_manuals_scenario_runs():
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/scenarios.md").read_text(), re.S)
    Path("my_layer.py").write_text(source)
    run = cli_json("scenario", "my_layer.py", "--sweep", "--variants=script", "--max-time=0.1")
    assert [(case["status"], case["convs"][0]["weight"][-1]) for case in run["cases"]] == [
        ("ok", 3),
        ("ok", 5),
        ("ok", 7),
    ]


def test_the_manuals_api_example_runs(capsys):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)
    exec(source, {})
    printed = capsys.readouterr().out
    assert "batch_norm folded away" in printed
    assert printed.endswith("1.0\n")
