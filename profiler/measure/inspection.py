"""Runs the collectors on a warmed call, and finds whose each kernel is."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from profiler.backends.interface import Prepared
from profiler.errors import summarise
from profiler.explain.attribution.executed_graph import ExecutedGraph
from profiler.explain.attribution.graph_replay import with_replayed_ops
from profiler.explain.attribution.modules import module_rows
from profiler.explain.evidence import Evidence
from profiler.explain.fusion.report import fusion_report
from profiler.explain.memory.records import GRAPHS, UNCLASSED
from profiler.explain.memory.usage import with_peak
from profiler.explain.ops.convolution import Convolution
from profiler.measure.case_spec import CaseSpec
from profiler.measure.cold_cache import flush_cache
from profiler.measure.collectors.memory import PeakMemory
from profiler.measure.collectors.onednn import collect_primitives
from profiler.measure.collectors.trace import TRACED_STEPS, collect_trace
from profiler.measure.explaining import explain_case
from profiler.measure.initial_state import InitialState
from profiler.runs.records import Case
from profiler.trace.events import Trace
from profiler.workload.building import is_channels_last, tensors_in
from profiler.workload.passes import checked_tensors
from profiler.workload.scenario import Workload

_MAX_PROFILER_SLOWDOWN = 1.5  # Beyond this, a CPU's op times get a warning.
_LONG_CALL_US = 1000  # In a sweep, one traced call of this length says as much as three.


class Inspector:
    """Create it before the workload's first call, since it saves the workload's initial state."""

    def __init__(self, case: Case, spec: CaseSpec, workload: Workload) -> None:
        self._case, self._spec = case, spec
        self._initial_state = InitialState(workload)
        self._memory = PeakMemory(workload, spec.device)
        fn = workload.fn
        modules = fn.named_modules() if isinstance(fn, torch.nn.Module) else ()
        self._classes = {
            path: getattr(module, "original_name", type(module).__name__)  # TorchScript's has this.
            for path, module in modules
            if path
        }
        self._output: Any = None
        self._given = None
        if inputs := tensors_in(workload.inputs):
            layout = "channels_last" if any(map(is_channels_last, inputs)) else None
            self._given = Convolution(pass_="forward", input=tuple(inputs[0].shape), layout=layout)

    def inspect(self, prepared: Prepared, trace_file: Path) -> list[torch.Tensor]:
        """Fills in the case, and returns the outputs of a warmed call from the initial state.

        A case of a sweep gets no module table and no fusion report.
        """
        spec = self._spec
        if spec.limits.sweep and not spec.settings.graph:
            self._explain(prepared, self._collect(prepared, trace_file))
        else:
            self._collect_with_graph(prepared, trace_file)
        return checked_tensors(self._output)

    def _collect_with_graph(self, prepared: Prepared, trace_file: Path) -> None:
        case, spec = self._case, self._spec
        try:
            graph, graph_failed = prepared.read_graph(), False
        except (RuntimeError, AttributeError) as error:  # Graphs are torch's private structures.
            graph, graph_failed = None, True
            case.warnings.append(f"It has no fusion report: its graph gave {summarise(error)}.")
        with prepared.mark_modules() if self._classes else nullcontext():
            plain = self._trace_without_cuda_graph(prepared, trace_file)
            trace = self._collect(prepared, trace_file)
        evidence = self._explain(
            prepared, with_replayed_ops(trace, plain) if plain else trace, graph
        )
        unmatched = sum(event.duration for event in evidence.trace.events if not event.op)
        if plain and unmatched:
            case.notes.append(
                f"Kernels of {evidence.micros(unmatched):.3g} µs differ from those of the call "
                "without the CUDA graph, so they have no op, module or conv row."
            )
        case.modules = module_rows(evidence, graph, self._classes) if self._classes else []
        case.fusion = None if graph_failed else fusion_report(evidence, graph)
        case.graph = (graph.text or None) if graph and spec.settings.graph else None
        slowdown = sum(row.total_us for row in case.modules) / (case.median_us or 1)
        if spec.device.type == "cpu" and slowdown > _MAX_PROFILER_SLOWDOWN:
            case.warnings.append(
                f"Under the profiler, a call took {slowdown:.1f}× the median, so its op and module "
                "times are too high. Trust the median, and measure a suspect module with "
                "`fuseprof layer`."
            )

    def _explain(
        self, prepared: Prepared, trace: Trace, graph: ExecutedGraph | None = None
    ) -> Evidence:
        case, steps = self._case, self._steps(prepared)
        evidence = explain_case(case, self._spec, prepared, trace, steps, self._given)
        if evidence.usage and case.peak_memory_bytes:
            # A CUDA graph's replay allocates nothing, so only the peak has its pool.
            replays = any(launch.replays_graph for launch in trace.launches)
            memory = evidence.usage.memory(graph, steps)
            case.memory = with_peak(
                memory, case.peak_memory_bytes, GRAPHS if replays else UNCLASSED
            )
        return evidence

    def _steps(self, prepared: Prepared) -> int:
        # Kernels that are lost from a CUDA graph show only as a difference between steps.
        is_long = (self._case.median_us or 0) > _LONG_CALL_US and not prepared.without_cuda_graph
        spec = self._spec
        return 1 if spec.settings.cold or (spec.limits.sweep and is_long) else TRACED_STEPS

    def _trace_without_cuda_graph(self, prepared: Prepared, file: Path) -> Trace | None:
        """Records the ops of a CUDA graph's kernels. The replay's trace then overwrites `file`."""
        if not (call := prepared.without_cuda_graph):
            return None
        device, steps = self._spec.device, self._steps(prepared)
        try:
            return collect_trace(call, device, file, steps, call, prepared.with_modules)
        except torch.OutOfMemoryError:
            self._case.warnings.append(
                "Its kernels have no ops or modules: the call without the CUDA graph, which "
                "shows them, does not fit in memory beside it. See the eager variant's."
            )
            return None

    def _collect(self, prepared: Prepared, trace_file: Path) -> Trace:
        """Records the trace, the peak memory and the outputs."""
        case, spec = self._case, self._spec
        call, device, cold = prepared.call, spec.device, spec.settings.cold
        with_modules = prepared.with_modules and not spec.limits.sweep
        steps = self._steps(prepared)
        if device.type == "cpu":
            case.primitives = collect_primitives(call, steps)

        def reset() -> None:
            self._output = None
            self._initial_state.restore(prepared.module_copy)
            self._memory.start()

        def call_and_keep_output() -> None:
            self._output = call()

        def before_single_step() -> None:
            if cold:
                flush_cache(device)  # Allocated any later, its buffer would count as the call's.
            reset()
            if cold:
                flush_cache(device)
            torch.zeros(1, device=device)  # CUPTI sets itself up on the first launch.

        facts = self._memory.facts()
        if steps == 1:
            trace = collect_trace(
                call_and_keep_output, device, trace_file, 1, before_single_step, with_modules, facts
            )
        else:
            trace = collect_trace(call, device, trace_file, steps, call, with_modules, facts)
            reset()
            call_and_keep_output()
        if device.type == "cpu":  # Its memory takes another call, which may overwrite the output.
            self._output = [tensor.clone() for tensor in checked_tensors(self._output)]
        peak = self._memory.read_bytes(call)
        if peak is not None and prepared.extra_memory_bytes is not None:
            case.peak_memory_bytes = peak + prepared.extra_memory_bytes
        return trace
