"""Finds the module of each kernel that Inductor launches, from the comments in its code."""

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import torch
from torch.fx import Node

from profiler.backends.marking import Origin, marked
from profiler.torch_compat import watch_inductor

_SOURCE_NODES = re.compile(r"\s*# Topologically Sorted Source Nodes: \[(.*?)\]")
_BACKWARD = re.compile(r"\s*# AOT ID: .*_backward")
_LIBRARY = re.compile(r"extern_kernels\.|torch\.ops\.|triton_tem_")
_LAUNCH = re.compile(rf"{_LIBRARY.pattern}|cpp_fused|\w+\.run$")
# A tuned model is traced on a copy, under this name.
_COPY_OF_ROOT = re.compile(r"L\['module'\]((?:\.|\[).*)?")


class InductorOrigins:
    """Watches a model being compiled, and can then mark its modules in the generated code."""

    def __init__(self, root: object, is_tuned: bool = False) -> None:
        modules = [*root.named_modules()] if isinstance(root, torch.nn.Module) else []
        self._by_path = {path: (path, type(module).__name__) for path, module in modules}
        self._by_id = {str(id(module)): self._by_path[path] for path, module in modules}
        self._is_tuned = is_tuned
        self._graphs: list[tuple[dict[str, Origin | None], list[ModuleType]]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the origins in each graph that is compiled meanwhile."""

        def before(graph: torch.fx.Graph) -> Callable[[list[ModuleType]], None]:
            origins = {node.name: self.origin_of(node) for node in graph.nodes}
            return lambda generated: self._graphs.append((origins, generated))

        with watch_inductor(before):
            yield

    @contextmanager
    def marking(self) -> Iterator[None]:
        """Runs each launch in an annotation that names the module of its last op."""
        # Dynamo gives no module to an op in the function that it started from. Without a graph
        # break, that function is the model's own.
        outermost = self._by_path.get("") if len(self._graphs) == 1 else None
        with ExitStack() as stack:
            for origins, modules in self._graphs:
                complete = {name: origin or outermost for name, origin in origins.items()}
                for generated in modules:
                    stack.enter_context(_marked_launches(generated, complete))
            yield

    def origin_of(self, node: Node) -> Origin | None:
        """Returns the innermost module around a node."""
        if not (stack := node.meta.get("nn_module_stack")):
            return self._by_path.get("") if self._is_tuned and stack is not None else None
        # Each entry has a module's id, then "@" for a later call, and the code that reaches it.
        for key, (code, _) in reversed(stack.items()):
            if origin := self._by_id.get(key.partition("@")[0]):
                return origin
            if found := _COPY_OF_ROOT.fullmatch(code):
                names = re.findall(r"\w+", (found[1] or "").replace("._modules[", "["))
                if origin := self._by_path.get(".".join(names)):
                    return origin
        return None


def _marked_launches(
    generated: ModuleType, origins: dict[str, Origin | None]
) -> AbstractContextManager[None]:
    source = Path(str(generated.__file__)).read_text()
    # A backward graph's comments name only the forward ops that it computes again.
    if _BACKWARD.match(source) or not (lines := launch_origins(source, origins)):
        return nullcontext()
    function = getattr(generated.call, "__func__", generated.call)
    return marked(function, source, lambda statement: lines.get(statement.lineno))


def launch_origins(source: str, origins: dict[str, Origin | None]) -> dict[int, Origin]:
    """Maps the line of each launch to the origin of the last node in the comment before it.

    Inductor's cache may hold the code of an equal graph with other names. That gets no origins.
    """
    comments = {
        number: [*filter(None, found[1].split(", "))]
        for number, line in enumerate(source.split("\n"), 1)
        if (found := _SOURCE_NODES.match(line))
    }
    if any(name not in origins for names in comments.values() for name in names):
        return {}
    callees = {
        node.lineno: ast.unparse(node.value.func)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Assign | ast.Expr) and isinstance(node.value, ast.Call)
    }
    launches = {number for number, callee in callees.items() if _LAUNCH.match(callee)}
    order = pairwise(sorted({*comments, *launches}))
    nodes = {
        line: comments[above] for above, line in order if line in launches and comments.get(above)
    }
    # A pointwise kernel also lists a library's op whose bias it adds, or whose input it writes.
    of_library = {names[-1] for line, names in nodes.items() if _LIBRARY.match(callees[line])}
    lines = {}
    for line, names in nodes.items():
        own = [] if _LIBRARY.match(callees[line]) else [n for n in names if n not in of_library]
        if origin := origins[(own or names)[-1]]:
            lines[line] = origin
    return lines
