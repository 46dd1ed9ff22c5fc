"""What people share holds no value from a script's command line, and none of their folders."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import profiler
from profiler.runs.command_line import shareable_command, shareable_note
from tests.jobs.support import run, script
from tests.support import DATA, SAMPLE, cli, recorded, save

ARGUMENTS = ["--hf-token", "hf_MADEUP", "--db=postgres://me:MADEUP@db.invalid/x", "--epochs", "10"]
STORED = "python train.py --hf-token … --db=… --epochs 10"


def test_a_run_stores_names_and_numbers_alone():
    name = script("for _ in range(40): net(torch.randn(2, 3, 8, 8))")
    result, _ = run("--out=o", str(Path(name).resolve()), *ARGUMENTS)
    assert result["notes"][0] == STORED
    for file in Path("o").iterdir():
        text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert b"MADEUP" not in text
        assert bytes(Path.cwd()) not in text


def test_an_old_run_is_shown_without_them():
    old = json.loads((DATA / "released/h200_lightning_script/run.json").read_text())
    old["notes"][0] = " ".join(["python /home/me/train.py", *ARGUMENTS])
    file = save(old)
    cli("report", file, "-o", "page.html")
    pages = [cli("show", file, f"--format={it}").stdout for it in ("table", "json")]
    for page in [*pages, Path("page.html").read_text(), repr(profiler.load_run(file))]:
        assert (STORED in page, "MADEUP" in page) == (True, False)
    assert "MADEUP" in file.read_text()


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("--lr 1e-3 --steps=50_000 -b 8 --shift -0.5 --amp", None),
        ("--max-tokens 100 --use-auth-token --pin-memory -- 7", None),
        ("trainer.epochs=3 +wandb.key=abc data=/mnt/x", "trainer.epochs=3 +wandb.key=… data=…"),
        ("-pSECRET --password 123456 --pin=1234", "-p… --password … --pin=…"),
        ("--token --Xy9_z --auth -Qq --name a=b", "--token … --auth … --name …"),
        ("c2vjcmv0== 4111111111111111 https://x.invalid/?key=1", "… … …"),
    ],
)
def test_what_is_kept(given, kept):
    assert shareable_note(f"python -m pkg.train {given}") == f"python -m pkg.train {kept or given}"


@given(
    st.lists(st.tuples(st.sampled_from(["", "--url ", "--url=", "a.b="]), st.text()), max_size=6)
)
def test_no_value_is_kept_whatever_is_around_it(drawn):
    words = [
        word for form, text in drawn for word in f"{form}x:SECRET{text}".split(" ", " " in form)
    ]
    stored = shareable_command(["python", "train.py", *words])
    assert "SECRET" not in stored
    assert shareable_note(stored) == stored


@pytest.mark.parametrize("kind", ["runs", "traces"])
def test_a_comparison_names_no_folder_above_its_sides(kind):
    sides = [Path(f"private/{name}/result").resolve() for name in ("old", "new")]
    for side in sides:
        side.parent.mkdir(parents=True)
        shutil.copytree(SAMPLE, side) if kind == "runs" else shutil.copy(recorded("zoo"), side)
    markdown = cli("compare", *sides, "--format=markdown", "-o", "page.html").stdout
    for page in (markdown, Path("page.html").read_text()):
        assert ("A: old/result" in page, "B: new/result" in page) == (True, True)
        assert "private/" not in page
