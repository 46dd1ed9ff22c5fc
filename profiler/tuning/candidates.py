"""Collects a layer's candidates from the registry of rewrites, and puts them in order."""

from collections.abc import Iterable

from profiler.tuning.generated import tries_generated_kernels
from profiler.tuning.rewrites import LAYER_REWRITES
from profiler.tuning.runtime.layer import Layer
from profiler.tuning.runtime.rewrite import LayerRewrite, Pass, Step, Steps, apply_steps, is_exact


def candidates(
    layer: Layer, allowed_dtype: str | None, computes: Pass = Pass.OUTPUT
) -> list[Steps]:
    """Returns the exact sequences of rewrites that are worth timing, the likeliest first."""
    prefix: Steps = ()
    for rewrite in LAYER_REWRITES:
        steps = rewrite.prefix(layer, allowed_dtype)
        if is_exact(layer, steps):
            prefix, layer = prefix + steps, apply_steps(layer, steps)
    with_kernels = tries_generated_kernels(layer.weight.device)
    rewrites = [
        rewrite
        for rewrite in LAYER_REWRITES
        if rewrite.computes == computes and (with_kernels or not rewrite.generated)
    ]
    proposed = [each for rewrite in rewrites for each in rewrite.candidates(layer)]
    ordered = dict.fromkeys(
        _with_fusion(layer, each.steps) if each.fuse else each.steps
        for each in sorted(proposed, key=lambda each: each.priority)
    )
    return [
        prefix + steps
        for steps in ordered
        if not any(each.unsafe_for(layer) for each in rewrites_in(steps)) and is_exact(layer, steps)
    ]


def rewrites_in(steps: Iterable[Step]) -> list[LayerRewrite]:
    """Returns the rewrite of each step, without its arguments."""
    return [step[0] for step in steps]


def without_fusion(steps: Steps) -> Steps:
    """Removes a fused op, which has fewer kernels to choose from and so can lose to its parts."""
    return tuple(step for step in steps if not _is_library_fusion(step[0]))


def step_names(steps: Iterable[Step]) -> list[str]:
    """Returns each step as a report shows it, such as "fold_width 4"."""
    return [" ".join([rewrite.name, *map(str, args)]) for rewrite, *args in steps]


def _is_library_fusion(rewrite: LayerRewrite) -> bool:
    return rewrite.fuses_epilogue and not rewrite.generated


def _with_fusion(layer: Layer, steps: Steps) -> Steps:
    options = [(*steps, (rewrite,)) for rewrite in LAYER_REWRITES if _is_library_fusion(rewrite)]
    return next((fused for fused in options if is_exact(layer, fused)), steps)
