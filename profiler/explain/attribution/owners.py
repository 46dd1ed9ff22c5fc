"""Finds the module that each op of a trace ran for."""

import re
from bisect import bisect_right
from collections import defaultdict
from operator import attrgetter

from profiler.explain.attribution.executed_graph import (
    ExecutedGraph,
    Module,
    by_event,
    called_ops,
)
from profiler.trace.events import BACKWARD, SCOPE, STACK_SCOPE, Op, Thread, Trace
from profiler.trace.ranks import pid_of

ROOT = "(top level)"

_WHOLE_GRAPHS = ("DifferentiableGraphBackward", "CompiledFunctionBackward")
_LEVEL = re.compile(r"(?:^|\.)([^.()]*)\(([^()]*)\)")
_NOT_ATTRIBUTES = ("TOP", "SELF", "UNKNOWN_INSTANCE", "")


def hierarchy_module(text: str) -> Module:
    """Parses TorchScript's text, such as `TOP(Net)::forward.conv(Conv2d)::forward.`."""
    return _hierarchy(text)[-1]


def _hierarchy(text: str) -> list[Module]:
    levels = _LEVEL.findall(text)
    named = [level for level in levels if level[0] not in _NOT_ATTRIBUTES]
    paths = [".".join(name for name, _ in named[: end + 1]) for end in range(len(named))]
    root: Module = ROOT, levels[0][1] if levels else None
    return [root, *((path, kind) for path, (_, kind) in zip(paths, named, strict=True))]


def module_classes(trace: Trace) -> dict[str, str | None]:
    """Returns the class of each module that the trace names, even one with no ops of its own."""
    texts = {op.hierarchy for op in trace.ops if op.hierarchy}
    scripted = (module for text in texts for module in _hierarchy(text))
    return dict([*scripted, *_scope_modules(trace).values()])


def op_owners(
    trace: Trace, graph: ExecutedGraph | None, repeats: int
) -> dict[Op | None, Module | None]:
    """Maps each op to its module. A backward op gets that of the forward op that it undoes."""
    placed, scopes = _placed(trace, graph, repeats), _Scopes(trace)
    owners: dict[Op | None, Module | None] = {}
    nodes: dict[Op | None, Op] = {}  # This is the innermost autograd node around an op.
    # Each thread numbers its own nodes, and a node does not name the thread in the trace's terms.
    makers: dict[tuple[str, int | None], dict[Thread, Module | None]] = defaultdict(dict)
    for op in trace.ops:
        outer = nodes.get(op.parent)
        # A checkpoint runs its forward pass again, and its own backward pass, inside a node.
        maker = op.thread if outer else pid_of(op.thread), op.sequence
        if op.name.startswith(BACKWARD):
            nodes[op], found = op, {*makers[maker].values()}
            owners[op] = None
            if len(found) == 1 and not op.name.endswith(_WHOLE_GRAPHS):
                owners[op] = found.pop()
            continue
        if outer:
            nodes[op] = outer
            owners[op] = scopes.around(op, since=outer.start) or owners[outer]
        else:
            known = next(filter(None, map(placed.get, op.lineage())), None) if placed else None
            owners[op] = known or scopes.around(op) or _scripted_owner(op)
        # Earlier ops that made no node show the same number. The last one made it.
        if op.sequence is not None and not (outer and op.sequence == outer.sequence):
            makers[maker][op.thread] = owners[op]
    return owners


def _placed(trace: Trace, graph: ExecutedGraph | None, repeats: int) -> dict[Op, Module]:
    if not (graph and graph.modules):
        return {}
    named = by_event(called_ops(trace))
    return {
        op: module
        for node, module in graph.modules.items()
        for op in graph.ops_of(node, named, repeats) or ()
    }


def _scripted_owner(op: Op) -> Module | None:
    """A scripted method's own time is that of ops which leave no event, in any module."""
    return hierarchy_module(op.hierarchy) if op.hierarchy and op.parent else None


def _scope_modules(trace: Trace) -> dict[Op, Module]:
    """Reads our own marks, which have attribute names, or else those of `with_stack=True`."""
    ours = {scope: found for scope in trace.scopes if (found := SCOPE.fullmatch(scope.name))}
    if ours:
        return {scope: (found[1] or ROOT, found[2]) for scope, found in ours.items()}
    modules: dict[Op, Module] = {}
    paths: dict[str, str] = {}
    for scope in trace.scopes:
        if not (found := STACK_SCOPE.fullmatch(scope.name)):
            continue
        name = found[1].replace(".", "_")
        if scope.parent:
            paths[name] = f"{modules[scope.parent][0]}.{name}"
        # With no parent, it keeps its earlier place: a checkpoint calls it again by itself.
        modules[scope] = paths.setdefault(name, name), found[2]
    return modules


class _Scopes:
    def __init__(self, trace: Trace) -> None:
        self._modules = _scope_modules(trace)
        self._by_thread = defaultdict(list)
        for scope in self._modules:
            self._by_thread[scope.thread].append(scope)

    def around(self, op: Op, since: float = float("-inf")) -> Module | None:
        """Returns the innermost module that was running the op, if it was entered late enough."""
        scopes = self._by_thread[op.thread]
        index = bisect_right(scopes, op.start, key=attrgetter("start"))
        for scope in scopes[index - 1].lineage() if index else ():
            if scope.end > op.start and scope.start >= since and scope in self._modules:
                return self._modules[scope]
        return None
