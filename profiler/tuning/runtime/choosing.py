"""Finds a plan's steps for a layer as it is now, and checks them before their first use."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from profiler.errors import summarise
from profiler.torch_compat import convolutions_allow_tf32
from profiler.torch_compat.dynamo import compile_lock
from profiler.tuning.checks.comparison import WrongResult
from profiler.tuning.checks.layer_check import LayerCheck
from profiler.tuning.kernels.card import runs_kernels
from profiler.tuning.layer import Layer, call_with_conversions
from profiler.tuning.plan import ExamplePlan, resolve
from profiler.tuning.rewrite import Pass, Steps, apply_steps, exact_steps, is_generated, rewrites_in
from profiler.tuning.rewrites.statistics import fuse_statistics
from profiler.tuning.runtime.passes import LayerPass
from profiler.tuning.sites import Operand, Site

_Result = TypeVar("_Result")
_passed: set[object] = set()  # These have been checked in this process.


def usable_steps(plan: ExamplePlan, layer: Layer, pass_: Pass, in_graph: bool) -> Steps:
    """Returns the plan's steps, or else those without a kernel, or none if both fail here."""
    if not (site := plan.site_for(layer, pass_)):
        return ()
    options = [resolve(site.steps if in_graph else site.steps_uncompiled)]
    if is_generated(options[0]):
        options = [
            *options[: runs_kernels(layer.weight.device)],
            resolve(site.steps_without_kernels),
        ]
    for wanted in options:
        try:
            steps = exact_steps(layer, wanted)
            # A gradient's steps describe another layer, so none of them can be left out.
            if is_generated(steps) != is_generated(wanted) or (
                pass_ != Pass.OUTPUT and steps != wanted
            ):
                continue
            if steps and _identity(layer, pass_, steps) not in _passed:
                check_steps(LayerCheck(layer, pass_), pass_, steps)
            return steps
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            message = f"The tuned model runs the {pass_} of {layer} in a slower way"
            warnings.warn(f"{message}, since its plan failed: {summarise(error)}.", stacklevel=2)
    return ()


def check_steps(
    check: LayerCheck, pass_: Pass, steps: Steps, result: Tensor | None = None
) -> float:
    """Returns the relative error of a pass with these steps, or raises `WrongResult`.

    The caller may have computed the `result` from the check's operands already.
    """
    layer = check.layer
    with torch.no_grad():
        if result is None and pass_ == Pass.OUTPUT:
            result = call_with_conversions(apply_steps(layer, steps), check.operands())
        elif result is None:
            x, y = (
                torch.empty(it, device="meta") for it in (layer.input_shape, layer.output_shape)
            )
            site = Site(layer, Operand.of(x), Operand.of(y))
            result = LayerPass(site, pass_, steps)(*check.operands())
        error, tolerance = check.error(result), check.tolerance(steps)
        if fuse_statistics in rewrites_in(steps):
            error = max(error, check.error_of_sums(apply_steps(layer, steps)))
    if steps and not error <= tolerance:
        raise WrongResult(f"relative error {error:.2g}, tolerance {tolerance:g}")
    _passed.add(_identity(layer, pass_, steps))
    return error


def in_clean_state(work: Callable[[], _Result]) -> _Result:
    """Runs a function on a new thread, free of the caller's autocast, modes, hooks and tracing."""

    def run() -> _Result:
        # The caller may be one of autograd's own threads, which cannot take more work.
        with torch.autograd.set_multithreading_enabled(False):
            result = work()
        if device is not None:  # The caller may go on in another stream.
            torch.cuda.default_stream(device).synchronize()
        return result

    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    # Tracing patches torch for the whole process, so only one thread may do it at a time.
    with compile_lock(), ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _identity(layer: Layer, pass_: Pass, steps: Steps) -> object:
    return layer.identity, layer.weight.device, convolutions_allow_tf32(), pass_, steps
