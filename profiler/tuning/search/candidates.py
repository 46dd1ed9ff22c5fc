"""Collects a layer's candidates from the registry of rewrites, and puts them in order."""

from profiler.runs.tuning import Allowed
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import (
    LayerRewrite,
    Pass,
    Steps,
    apply_steps,
    is_exact,
    is_generated,
    rewrites_in,
)
from profiler.tuning.rewrites import REWRITES
from profiler.tuning.rewrites.adjoint import adjoint, flip_weight
from profiler.tuning.search.generated import tries_generated_kernels


def candidates(layer: Layer, allowed: Allowed, name: Pass = Pass.OUTPUT) -> list[Steps]:
    """Returns the ways to compute a pass that are worth timing, the likeliest first."""
    forward = _proposed(layer, allowed, Pass.OUTPUT)
    if name == Pass.OUTPUT:
        return forward
    own = _proposed(layer, allowed, name)
    if name == Pass.INPUT_GRADIENT and is_exact(layer, [(adjoint,)]):
        own += [((adjoint,), *steps) for steps in _adjoint_candidates(adjoint(layer), allowed)]
    through_autograd = [steps for steps in forward if not is_generated(steps)]
    return [*own[:1], *through_autograd[:1], *own[1:], *through_autograd[1:]]


def without_fusion(steps: Steps) -> Steps:
    """Removes a fused op, which has fewer kernels to choose from and so can lose to its parts."""
    return tuple(step for step in steps if not _is_library_fusion(step[0]))


def _proposed(layer: Layer, allowed: Allowed, computes: Pass) -> list[Steps]:
    prefix: Steps = ()
    for rewrite in REWRITES.values():
        steps = rewrite.prefix(layer, allowed.dtype)
        if is_exact(layer, steps):
            prefix, layer = prefix + steps, apply_steps(layer, steps)
    with_kernels = tries_generated_kernels(layer.weight.device)
    rewrites = [
        rewrite
        for rewrite in REWRITES.values()
        if rewrite.computes == computes and (with_kernels or not rewrite.generated)
        if rewrite.name in allowed.rewrites or not rewrite.needs_allowing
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


def _adjoint_candidates(backward: Layer, allowed: Allowed) -> list[Steps]:
    """Returns the ways to compute an adjoint that autograd's own gradient does not cover."""
    if not is_exact(backward, [(flip_weight,)]):
        # It is another kind of layer, with rewrites of its own. A lone step only sets the layout.
        return [steps for steps in candidates(backward, allowed) if len(steps) > 1]
    kernels = filter(is_generated, candidates(flip_weight(backward), allowed))
    # A kernel that takes a transposed layer flips the weight as it reads it, which saves a launch.
    return [steps if is_exact(backward, steps) else ((flip_weight,), *steps) for steps in kernels]


def _is_library_fusion(rewrite: LayerRewrite) -> bool:
    return rewrite.fuses_epilogue and not rewrite.generated


def _with_fusion(layer: Layer, steps: Steps) -> Steps:
    options = [(*steps, (it,)) for it in REWRITES.values() if _is_library_fusion(it)]
    return next((fused for fused in options if is_exact(layer, fused)), steps)
