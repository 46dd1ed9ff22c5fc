"""The ways to execute a workload. Each returns a call that takes no arguments."""

import io
from typing import Any

import torch

from profiler.workload.passes import Call, call_of
from profiler.workload.scenario import Skip, Workload


def prepare(run_as: str, workload: Workload, device: torch.device) -> Call:
    if workload.pass_ == "backward" and run_as != "eager":
        raise Skip("the backward pass alone is timed only eagerly; use pass=forward_backward")
    return _WAYS[run_as](workload, device)


def _eager(workload: Workload, device: torch.device) -> Call:
    return call_of(workload.fn, workload)


def _script(workload: Workload, device: torch.device) -> Call:
    return call_of(_scripted(workload), workload)


def _frozen(workload: Workload, device: torch.device) -> Call:
    if workload.pass_:
        raise Skip("freezing is for inference")
    frozen = torch.jit.optimize_for_inference(torch.jit.freeze(_scripted(workload).eval()))
    return call_of(frozen, workload)


def _scripted(workload: Workload) -> Any:
    """Scripting the same code again reuses its warmed plan; a saved and loaded copy is cold."""
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(workload.fn), saved)
    saved.seek(0)
    return torch.jit.load(saved)


def _cuda_graph(workload: Workload, device: torch.device) -> Call:
    """Replays on the captured inputs, so no copy in or out is part of the call."""
    call = _eager(workload, device)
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

    return replay


def _compile(workload: Workload, device: torch.device) -> Call:
    torch.compiler.reset()
    # Without this option, Inductor's CPU kernels leave no event in a trace.
    options: dict[str, Any] = {"cpp.enable_kernel_profile": True} if device.type == "cpu" else {}
    return call_of(torch.compile(workload.fn, dynamic=False, options=options), workload)


_WAYS = {
    "eager": _eager,
    "script": _script,
    "frozen": _frozen,
    "cuda_graph": _cuda_graph,
    "compile": _compile,
}
