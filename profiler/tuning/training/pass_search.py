"""Chooses the fastest way for each pass of each distinct convolution, conversions included."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from profiler.runs.tuning import Try, TunedLayer
from profiler.tuning import estimates
from profiler.tuning.candidates import candidates, step_names
from profiler.tuning.generated import compile_side_by_side, is_generated
from profiler.tuning.layer_group import TF32_ERROR
from profiler.tuning.rewrites.adjoint import adjoint, flip_weight
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.runtime.layer import Layer
from profiler.tuning.runtime.plan import plan_key
from profiler.tuning.runtime.rewrite import Pass, Steps, apply_steps, is_exact
from profiler.tuning.search_log import SearchLog, WrongResult
from profiler.tuning.timing import layer_seconds
from profiler.tuning.training.steps import TrainingStep
from profiler.tuning.training_runtime.convolutions import Intercepting
from profiler.tuning.training_runtime.pass_check import PassCheck
from profiler.tuning.training_runtime.passes import LayerPass
from profiler.tuning.training_runtime.sites import Operand, Site

_MIN_PASS_SHARE = 0.005  # A pass that takes less of the step is left as it is.
_MIN_PASS_GAIN = 1.1  # A rewritten layer costs the host more, and hides its ops from a compiler.
_MAX_REFERENCE_S, _COMPILING_SHARE = 5, 0.25


def count_passes(step: TrainingStep) -> Counter[tuple[Site, Pass]]:
    """Runs the forward pass, and counts the passes of convolutions that a step will need."""
    counts = Counter[tuple[Site, Pass]]()

    def counted(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needed = zip(Pass, (True, x.requires_grad, weight.requires_grad), strict=True)
        counts.update((site, name) for name, is_needed in needed if is_needed and x.numel())
        return site.function(x, weight, bias, *site.settings, **dict(site.named_settings))

    with Intercepting(lambda site: partial(counted, site)):
        step.forward(step.workload.fn)
    return counts


def pass_candidates(layer: Layer, name: Pass) -> list[Steps]:
    """Returns the ways to compute a pass that are worth timing, the likeliest first."""
    forward = candidates(layer, None)
    if name == Pass.OUTPUT:
        return forward
    own = candidates(layer, None, name)
    if name == Pass.INPUT_GRADIENT and is_exact(layer, [(adjoint,)]):
        own += [((adjoint,), *steps) for steps in _adjoint_candidates(adjoint(layer))]
    through_autograd = [steps for steps in forward if not is_generated(steps)]
    return [*own[:1], *through_autograd[:1], *own[1:], *through_autograd[1:]]


def _adjoint_candidates(backward: Layer) -> list[Steps]:
    """Returns the ways to compute an adjoint that autograd's own gradient does not cover."""
    if not is_exact(backward, [(flip_weight,)]):
        # It is another kind of layer, with rewrites of its own. A lone step only sets the layout.
        return [steps for steps in candidates(backward, None) if len(steps) > 1]
    kernels = filter(is_generated, candidates(flip_weight(backward), None))
    # A kernel that takes a transposed layer flips the weight as it reads it, which saves a launch.
    return [steps if is_exact(backward, steps) else ((flip_weight,), *steps) for steps in kernels]


@dataclass(eq=False)
class _PassGroup:
    """The calls of one pass of one distinct convolution, and how its candidates did."""

    site: Site
    layer: Layer
    y: Operand
    name: Pass
    count: int
    label: str
    results: dict[Steps, Try] = field(default_factory=dict)

    def time_us(self, steps: Steps) -> float:
        return self.results[steps].time_us or 0

    def options(self) -> list[Steps]:
        """Returns the candidates. Among the kernels, those that convert no layout come first."""
        x = torch.empty_strided(*self.site.x, device="meta")
        has = {contiguous: x.is_contiguous(), channels_last: x.movedim(1, -1).is_contiguous()}
        found = pass_candidates(self.layer, self.name)
        found = [steps for steps in found if len(steps) > 1 or not has.get(steps[0][0])]

        def converts(steps: Steps) -> bool:
            return not all(has.get(rewrite, True) for rewrite, *_ in steps)

        kernels = iter(sorted(filter(is_generated, found), key=converts))
        return [next(kernels) if is_generated(steps) else steps for steps in found]

    def best(self, with_kernels: bool = True) -> Steps:
        allowed = [steps for steps in self.results if with_kernels or not is_generated(steps)]
        return min(allowed, key=lambda it: self.time_us(it) * (_MIN_PASS_GAIN if it else 1))


class PassSearch:
    """Tries candidates on the passes of these sites. `setting` ends each one's name in a report."""

    def __init__(
        self, log: SearchLog, counts: Mapping[tuple[Site, Pass], int], setting: str, limit_s: float
    ) -> None:
        self._log, self._limit_s = log, limit_s
        self._checks: dict[Site, PassCheck] = {}
        layers = {site: site.as_layer() for site, _ in counts}
        groups: dict[str, _PassGroup] = {}
        for (site, name), count in counts.items():
            if (found := layers[site]) and _affords_reference(found[0]):
                label = f"{name} of {found[0]}{setting}"
                groups.setdefault(label, _PassGroup(site, *found, name, 0, label)).count += count
        self._groups = sorted(
            groups.values(), key=lambda it: -it.count * estimates.products(it.layer)
        )

    def run(self, step_s: float, share: float) -> None:
        """Times each pass as written, and then the candidates, the costliest passes' first."""
        for group in self._groups:
            self._try(group, (), max(share, 1))
        self._groups = [group for group in self._groups if group.results]
        ranked = [
            (rank / (group.count * group.time_us(())), group, steps)
            for group in self._groups
            if group.count * group.time_us(()) >= _MIN_PASS_SHARE * 1e6 * step_s
            for rank, steps in enumerate(group.options(), 1)
        ]
        ranked.sort(key=lambda entry: entry[0])
        if generated := [(group, steps) for _, group, steps in ranked if is_generated(steps)]:
            self._log.announce(f"compiling {len(generated)} generated kernels")
            layers = (apply_steps(group.layer, steps) for group, steps in generated)
            compile_side_by_side(layers, _COMPILING_SHARE * self._log.budget_s)
        for _, group, steps in ranked:
            # Every pass gets one candidate if it can, or the time spent on it would be wasted.
            self._try(group, steps, share if len(group.results) > 1 else max(share, 1))
        self._checks.clear()

    @property
    def saved_s(self) -> float:
        """The time that the best candidates would save in a step."""
        return sum(it.count * (it.time_us(()) - it.time_us(it.best())) for it in self._groups) / 1e6

    def table(self, with_kernels: bool = True) -> dict[str, Steps]:
        """Returns the best steps, as a plan holds them."""
        return {plan_key(it.layer, it.name): it.best(with_kernels) for it in self._groups}

    def mark_winners(self) -> list[TunedLayer]:
        """Records that the best tries were kept, and returns the report's rows."""
        rows = []
        for group in self._groups:
            before, after = group.results[()], group.results[group.best()]
            after.outcome, errors = "won", (before.relative_error or 0, after.relative_error or 0)
            is_float32 = group.site.dtype == torch.float32 and group.site.device.type == "cuda"
            rows.append(
                TunedLayer(
                    layer=f"{group.name} of {group.layer}",
                    count=group.count,
                    rewrites=after.rewrites,
                    original_us=before.time_us,
                    tuned_us=after.time_us,
                    relative_error=after.relative_error,
                    moved_to_tf32=is_float32 and errors[0] < TF32_ERROR < errors[1],
                )
            )
        return rows

    def _try(self, group: _PassGroup, steps: Steps, share: float) -> None:
        expected_s = 3e-6 * group.time_us(()) if steps else 0
        measure: Callable[[Try], Any] = partial(self._check_and_time, group, steps)
        fits = self._log.has_time(expected_s, share)
        record = self._log.run_try(group.label, step_names(steps), measure, self._limit_s, fits)
        if record and record.outcome == "slower":
            group.results[steps] = record

    def _check_and_time(self, group: _PassGroup, steps: Steps, record: Try) -> None:
        if group.site not in self._checks:
            self._checks[group.site] = PassCheck(group.layer)
        check = self._checks[group.site]
        layer_pass = LayerPass(group.site, group.layer, group.y, group.name, steps)
        with torch.no_grad():
            error = check.error(layer_pass)
            record.relative_error = error if error < 1e9 else 1e9
            if steps and not error <= check.tolerance:
                raise WrongResult(f"relative error {error:.2g}, tolerance {check.tolerance:g}")
            operands = layer_pass.laid_out(check.operands(group.name))
            seconds = layer_seconds(lambda: layer_pass(*operands), group.site.device, False)
        record.time_us = record.converted_us = 1e6 * seconds


def _affords_reference(layer: Layer) -> bool:
    one_sample = 3 * estimates.direct_products(layer) / layer.input_shape[0]
    return estimates.float64_s(one_sample, layer.weight.is_cuda) <= _MAX_REFERENCE_S
