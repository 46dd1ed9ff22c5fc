"""The code that goes into an emitted file."""

import ast
import inspect
import subprocess
import sys
from collections import Counter
from importlib import import_module

import pytest

from profiler.tuning.bundling import bundle
from profiler.tuning.rewrites import CALL_REWRITES, LAYER_REWRITES
from tests.support import ROOT

REWRITES = [*LAYER_REWRITES, *CALL_REWRITES]
MODULES = sorted({each.transform.__module__ for each in REWRITES})
SOURCE = bundle(["profiler.tuning.training_runtime.trainable", *MODULES])


def test_every_rewrites_file_is_in_the_registry():
    files = (ROOT / "profiler/tuning/rewrites").glob("[!_]*.py")
    assert [name.rpartition(".")[2] for name in MODULES] == sorted(file.stem for file in files)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_copied_whole_but_for_its_imports_of_the_others(name):
    source = inspect.getsource(import_module(name))
    *_, last_import = (n for n in ast.parse(source).body if isinstance(n, ast.ImportFrom))
    head = source[: source.index("from profiler.")]
    body = "".join(source.splitlines(keepends=True)[last_import.end_lineno :])
    assert head + body in bundle([name])


def test_the_bundle_imports_only_torch_its_triton_and_the_standard_library():
    nodes = list(ast.walk(ast.parse(SOURCE)))
    names = [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    names += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    packages = {name.partition(".")[0] for name in names}
    assert packages - sys.stdlib_module_names == {"torch", "triton"}


def test_no_two_modules_define_the_same_name():
    names = Counter()
    for node in ast.parse(SOURCE).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names[node.name] += 1
        elif isinstance(node, ast.Assign):
            names.update(n.id for n in ast.walk(node.targets[0]) if isinstance(n, ast.Name))
    imports = [n for n in ast.parse(SOURCE).body if isinstance(n, ast.Import | ast.ImportFrom)]
    origins = {(getattr(n, "module", ""), it.name, it.asname) for n in imports for it in n.names}
    names.update(alias or name for _, name, alias in origins)
    assert [name for name, count in names.items() if count > 1] == []
    scope = {"__name__": __name__}
    exec(SOURCE, scope)
    assert [scope[each.name].name for each in REWRITES] == [each.name for each in REWRITES]


@pytest.mark.parametrize("name", [*MODULES, "profiler.tuning.training_runtime.trainable"])
def test_each_rewrite_brings_every_name_that_it_uses(name):
    """Ruff finds a missing name even in code that only a GPU runs."""
    pytest.importorskip("ruff")
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"]
    done = subprocess.run(ruff, input=bundle([name]), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
