"""The rules of docs/architecture.md that the import check cannot express."""

import ast
import re
from pathlib import Path

import torch

import profiler
from profiler import backends
from tests.support import ROOT

PRIVATE = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]\w*|\._(schema|timeit)\b|kineto_results")


def test_private_parts_of_torch_are_used_in_one_package_only():
    users = set()
    for file in (ROOT / "profiler").rglob("*.py"):
        nodes = ast.walk(ast.parse(file.read_text()))
        code = [ast.unparse(n) for n in nodes if isinstance(n, ast.Attribute | ast.ImportFrom)]
        if any(map(PRIVATE.search, code)):
            users.add(file.parent.name)
    assert users == {"torch_compat"}


def test_a_new_backend_is_one_file(monkeypatch, request):
    Path("twice.py").write_text("""
from profiler.backends.interface import Backend, Prepared
from profiler.workload.passes import call_of

def prepare(workload, target):
    call = call_of(workload.fn, workload)
    return Prepared(lambda: call() and call(), notes=["It runs twice."])

BACKENDS = [Backend(name="twice", prepare_fn=prepare)]
""")
    monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(Path.cwd())])
    backends.all_backends.cache_clear()
    request.addfinalizer(backends.all_backends.cache_clear)
    *_, case = profiler.profile(torch.nn.Tanh(), torch.ones(1), max_time=0.01).cases
    assert (case.variant, case.status, case.notes) == ("twice", "ok", ["It runs twice."])
    assert [row.calls for row in case.kernels if row.name == "aten::tanh"] == [2]
