"""The manual's examples, run in order in a folder like a checkout."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from benchmarks.tuning_tables import page_with_tables
from tests.support import MEASURING, ROOT, cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    return re.findall(r"^(?:scripts/)?fuseprof (.*)", "".join(blocks(page, "")), re.M)


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [text for kind, text in found if kind == language]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda p: p.name)
def test_the_commands_run(page):
    """One that says what it needs, or that never ends, has only its options checked."""
    shutil.copytree(ROOT / "traces/samples", "traces/samples")
    Path("tests").symlink_to(ROOT / "tests")
    for source in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", source):
            Path(named[1]).write_text(source)
    for line in commands(page):
        args = shlex.split(line, comments=True)
        if "# needs" in line or args[0] == "board":
            assert "Usage" in cli(*args[: 1 if args[0] == "run" else None], "--help").stdout
            continue
        done = cli(*args, "--max-time=0.05") if args[0] in MEASURING else cli(*args)
        assert done.stdout or Path(args[-1]).stat().st_size


def test_the_api_example_runs(capsys):
    [source] = blocks(ROOT / "docs/api.md", "python")
    exec(source, {})
    printed = capsys.readouterr().out
    assert "batch_norm folded away" in printed
    assert printed.endswith("1.0\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [title.lower().replace(" ", "-") for title in headings]


def test_every_option_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = re.findall(r"^  (\w+)  ", cli("--help").stdout.partition("Commands:")[2], re.M)
    options = {o for name in names for o in re.findall(r"--[a-z0-9-]+", cli(name, "--help").stdout)}
    assert {"--sweep", "--port"} < options
    assert {option for option in options if option not in manual} <= {"--help"}


def test_the_tuning_tables_are_those_of_the_stored_results():
    assert page_with_tables() == (ROOT / "docs/benchmarks.md").read_text()
