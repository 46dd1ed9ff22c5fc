"""The ways to execute a workload."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from profiler.runs.tuning import Tuning
from profiler.workload.passes import Call, call_of
from profiler.workload.scenario import Skip, Workload
from profiler.workload.scripting import reloaded, scripted


@dataclass(frozen=True)
class Origins:
    """The modules of the nodes that `optimize_for_inference` replaces, which it forgets."""

    convolutions: dict[int, str] = field(default_factory=dict)  # by the weight's address
    linears: list[str] = field(default_factory=list)  # in order; each becomes a matmul and an add


@dataclass(frozen=True)
class Fix:
    """What a tuned variant brings."""

    record: Tuning
    source: str | None = None  # of the emitted file
    held_bytes: int = 0  # beyond the original's weights
    build_seconds: float = 0


@dataclass(frozen=True)
class Prepared:
    call: Call
    fn: Callable[..., Any] | None = None  # what takes the inputs, if it could take others too
    module: Any = None  # TorchScript's
    unfrozen: Any = None  # what that was frozen from
    origins: Origins = field(default_factory=Origins)
    # Whether the profiler may ask TorchScript for module names. Not in a frozen module, which has
    # lost some, and, if someone else froze it, can crash the process when asked.
    names_modules: bool = False
    generated_code: Callable[[], list[str]] | None = None  # Inductor's, once it has been called
    notes: list[str] = field(default_factory=list)
    fix: Fix | None = None


def prepare(
    run_as: str, workload: Workload, device: torch.device, may_trace: bool = False
) -> Prepared:
    if workload.pass_ == "backward" and run_as != "eager":
        raise Skip("the backward pass alone is timed only eagerly; use pass=forward_backward")
    if run_as in ("script", "frozen"):
        return _torchscript(workload, may_trace, freeze=run_as == "frozen")
    return {"eager": _eager, "cuda_graph": _cuda_graph, "compile": _compile}[run_as](
        workload, device
    )


def _eager(workload: Workload, device: torch.device) -> Prepared:
    if not isinstance(workload.fn, torch.jit.ScriptModule):
        return Prepared(call_of(workload.fn, workload), workload.fn)
    call = call_of(reloaded(workload.fn), workload)

    def interpreted() -> Any:
        with torch.jit.optimized_execution(False):
            return call()

    return Prepared(interpreted, names_modules=True)


def _torchscript(workload: Workload, may_trace: bool, freeze: bool) -> Prepared:
    if freeze and workload.pass_:
        raise Skip("freezing is for inference")
    source, notes = scripted(workload, may_trace)
    if not freeze:  # a trace holds for one shape
        fn = None if notes else source
        return Prepared(call_of(source, workload), fn, source, names_modules=True, notes=notes)
    # Freezing deletes the methods that it inlines, and its nodes go on pointing at them, so an
    # error's traceback would crash. Inlined beforehand, they point at the source's, which stay.
    torch._C._jit_pass_inline(source.graph)
    module = torch.jit.freeze(source.eval())
    origins = _origins(module.graph)
    module = torch.jit.optimize_for_inference(module)
    fn = None if notes else module
    return Prepared(call_of(module, workload), fn, module, source, origins, notes=notes)


def _origins(graph: Any) -> Origins:
    convolutions = {
        weight.data_ptr(): node.getModuleHierarchy()
        for node in graph.nodes()
        if "conv" in node.kind() and isinstance(weight := node.inputsAt(1).toIValue(), torch.Tensor)
    }
    linears = [node.getModuleHierarchy() for node in graph.findAllNodes("aten::linear")]
    return Origins(convolutions, linears)


def _cuda_graph(workload: Workload, device: torch.device) -> Prepared:
    """Replays on the captured inputs, so no copy in or out is part of the call."""
    call = _eager(workload, device).call
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        call()  # libraries cannot choose plans or allocate handles during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = call()

    def replay() -> Any:
        graph.replay()
        return output

    return Prepared(replay)


def _compile(workload: Workload, device: torch.device) -> Prepared:
    if isinstance(workload.fn, torch.jit.ScriptModule):
        raise Skip("torch.compile cannot see into TorchScript; give the Python source or a .pt2")
    torch.compiler.reset()
    # Without the first, Inductor's CPU kernels leave no event in a trace. Without the second, its
    # dropout draws other numbers than eager's, and the output cannot be checked.
    options: dict[str, Any] = {"cpp.enable_kernel_profile": device.type == "cpu"}
    options["fallback_random"] = True
    fn = torch.compile(workload.fn, dynamic=False, options=options)
    earlier = len(_generated_modules())

    def generated_code() -> list[str]:
        files = [m.__file__ for m in _generated_modules()[earlier:] if hasattr(m, "call")]
        return [Path(file).read_text() for file in dict.fromkeys(files)]

    return Prepared(call_of(fn, workload), fn, generated_code=generated_code)


def _generated_modules() -> list[Any]:
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return list(getattr(cache, "modules", []))
