"""Takes one case through its stages: build, warm up, time, capture, check."""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter

import torch

from profiler.errors import summarise
from profiler.explain.attribution.modules import module_rows
from profiler.explain.evidence import Evidence
from profiler.explain.findings import find_causes
from profiler.explain.fusion.groups import fused_groups
from profiler.explain.fusion.report import fusion_report
from profiler.explain.tables import cpu_op_rows
from profiler.measure import cache, capture, environment, timing
from profiler.measure.gpu_health import GpuHealth
from profiler.measure.jit_graph import read_executed
from profiler.measure.messages import Outcome
from profiler.measure.probe import Probe
from profiler.measure.reshaping import new_shape_seconds
from profiler.measure.verifying import missing_kernel, verify
from profiler.runs.records import EAGER, Case, Environment, Settings
from profiler.trace.events import Trace
from profiler.workload.building import build_workload
from profiler.workload.loading import Loaded
from profiler.workload.passes import Call, checked_tensors
from profiler.workload.scenario import Workload
from profiler.workload.scopes import module_scopes
from profiler.workload.variants import Prepared, prepare

BUILDING, PREPARING, WARMING = "building", "preparing", "warming up"

_MOST_INFLATION = 1.5
_LONG_CALL_US = 1000  # in a sweep, one traced call this long says as much as three


@dataclass
class Trial:
    case: Case
    loaded: Loaded
    device: torch.device
    environment: Environment
    settings: Settings
    pace: timing.Pace
    enter: Callable[[str], None]
    health: GpuHealth | None
    tune: Callable[[Workload], Prepared] | None

    def run(self, trace_name: str) -> Outcome:
        case, env, device = self.case, self.environment, self.device
        variant = self.loaded.variants[case.variant]
        self.enter(BUILDING)
        workload = build_workload(self.loaded.scenario, variant, case.params, device)
        probe = Probe(workload, device)
        with torch.set_grad_enabled(workload.pass_ is not None):
            self.enter(PREPARING)
            environment.synchronise(device)
            start = perf_counter()
            prepared = (
                self.tune(workload)
                if self.tune
                else prepare(variant.run_as, workload, device, self.loaded.brought)
            )
            fix = prepared.fix
            case.tuning = fix.record if fix else None
            self._time(prepared.call, fix.build_seconds if fix else perf_counter() - start)

            self.enter("capturing a trace")
            with tempfile.TemporaryDirectory() as scratch:
                self._study(workload, prepared, probe, file := Path(scratch, trace_name))
                files = {trace_name: file.read_bytes()}

            self.enter("checking the output")
            tf32 = device.type == "cuda" and env.any_tf32
            verdict = verify(checked_tensors(probe.output), self.loaded, case, device, tf32)
            problem = verdict.problem or missing_kernel(case, list(workload.must_run))

            usual = self.loaded.brought and variant.run_as != "compile"
            if (usual or self.settings.recompile) and prepared.fn is not None and not problem:
                self.enter("trying another batch size")
                seconds = new_shape_seconds(prepared.fn, workload, device)
                case.new_shape_us = seconds and seconds * 1e6
        case.warnings += filter(None, [verdict.doubt])
        case.workspace_bytes, case.proved = workload.workspace_bytes, list(workload.must_run)
        case.notes, case.trace = prepared.notes, trace_name
        if fix and fix.source and fix.record.file:
            files[fix.record.file] = fix.source.encode()
            case.peak_memory_bytes = (case.peak_memory_bytes or 0) + fix.held_bytes
        if problem:
            case, files = case.without_figures("failed", problem), {}
        case.relative_error, case.tolerance = verdict.relative_error, verdict.tolerance
        return Outcome(case, files=files)

    def _study(self, workload: Workload, prepared: Prepared, probe: Probe, file: Path) -> None:
        """A sweep or a tuned case gets the trace's tables. Others get modules and fusion too."""
        case, run_as = self.case, self.loaded.variants[self.case.variant].run_as
        graphed = "cuda_graph" in (case.tuning.rewrites if case.tuning else [run_as])
        if case.tuning or (self.pace.brief and not self.settings.graph):
            self._inspect(prepared, probe, file, graphed)
            return
        try:
            graph, readable = read_executed(prepared, workload, self.device), True
        except (RuntimeError, AttributeError) as error:  # these are torch's private structures
            graph, readable = None, False
            case.warnings.append(f"It has no fusion report: its graph gave {summarise(error)}.")
        nested = _has_layers(workload)
        with module_scopes(workload.fn) if nested and run_as == EAGER else nullcontext():
            evidence = self._inspect(prepared, probe, file, graphed)
        case.modules = module_rows(evidence, graph) if nested else []
        case.fusion = fusion_report(evidence, graph) if readable else None
        case.graph = graph.text if graph and self.settings.graph else None
        case.warnings += _inflated(case) if self.device.type == "cpu" else []

    def _time(self, call: Call, preparation: float) -> None:
        case = self.case
        self.enter(WARMING)
        warmup = timing.warm_up(call, self.device, self.pace)
        self.enter("timing")
        times = timing.time_calls(call, self.device, warmup, self.pace, self.environment.cold)
        case.warnings = timing.doubts(warmup, times)
        case.warnings += self.health.warnings() if self.health else []
        case.median_us, case.iqr_us = times.median * 1e6, times.iqr and times.iqr * 1e6
        case.samples, case.steady = times.samples, times.steady
        case.host_us = warmup.host * 1e6 if self.device.type == "cuda" else None
        case.first_call_us = (preparation + warmup.first_call) * 1e6
        case.specialise_us = warmup.specialising and warmup.specialising * 1e6
        case.warmup_calls = warmup.calls

    def _inspect(self, prepared: Prepared, probe: Probe, file: Path, graphed: bool) -> Evidence:
        """Trace the call, and leave the probe with the outputs of a warmed one."""
        case, device, cold = self.case, self.device, self.environment.cold
        call, named = prepared.call, prepared.names_modules and not self.pace.brief
        long = self.pace.brief and not graphed and (case.median_us or 0) > _LONG_CALL_US
        steps = 1 if cold or long else capture.STEPS
        if device.type == "cpu":
            case.primitives = capture.onednn_primitives(call, steps)

        def lead_in() -> None:
            if cold:
                cache.flush(device)  # first, or its buffer would count as the call's memory
            probe.reset(prepared.module)
            if cold:
                cache.flush(device)
            torch.zeros(1, device=device)  # CUPTI sets itself up on the first launch

        if steps == 1:
            trace = capture.capture_whole(
                partial(probe.run, call), device, file, steps, lead_in, named
            )
        else:
            trace = capture.capture_whole(call, device, file, steps, call, named)
            probe.reset(prepared.module)
            probe.run(call)
        if device.type == "cpu":  # its memory takes another call, which may write to the output
            probe.output = [tensor.clone() for tensor in checked_tensors(probe.output)]
        case.peak_memory_bytes = probe.peak_memory(call)
        return self._explain(trace, steps)

    def _explain(self, trace: Trace, steps: int) -> Evidence:
        case, env, on_gpu = self.case, self.environment, self.device.type == "cuda"
        evidence = Evidence(
            trace,
            repeats=steps,
            median_us=case.median_us,
            flags={
                "benchmark": env.cudnn_benchmark,
                "deterministic": env.deterministic,
                "tf32": env.tf32,
            },
            primitives=case.primitives,
        )
        case.kernels = evidence.kernels if on_gpu else cpu_op_rows(trace, steps)
        case.convs, case.findings = evidence.convs, find_causes(evidence)
        case.fused = fused_groups(evidence)
        if trace.events and not evidence.lost_launches:
            case.device_time_us = evidence.device_time_us
        if on_gpu and any(isinstance(row.calls, float) for row in case.kernels):
            case.warnings.append(
                "Calls ran different kernels, or some were lost, so the kernel table is an "
                "average. Compare the trace's steps with `fuseprof trace --steps`."
            )
        return evidence


def _inflated(case: Case) -> list[str]:
    ratio = sum(row.total_us for row in case.modules) / (case.median_us or 1)
    warning = (
        f"Under the profiler, a call took {ratio:.1f}× the median, so its op and module times are "
        "too high. Trust the median, and measure a suspect module with `fuseprof layer`."
    )
    return [warning] if ratio > _MOST_INFLATION else []


def _has_layers(workload: Workload) -> bool:
    return isinstance(workload.fn, torch.nn.Module) and any(True for _ in workload.fn.children())
