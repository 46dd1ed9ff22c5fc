"""Sends each call to the program for its shapes, which is built on demand, or to the original."""

import inspect
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from profiler.tuning.runtime.capture import Captured, capture
from profiler.tuning.runtime.flattening import CallSignature, flatten_call
from profiler.tuning.runtime.matching import find_layers
from profiler.tuning.runtime.module_copy import copy_original, modules_in, without_hooks
from profiler.tuning.runtime.plan import Plan, convolution_in, nearest_plan
from profiler.tuning.runtime.program import Program, build_program, check_program
from profiler.tuning.runtime.watch import Watch

MAX_NEW_SHAPES = 16  # Each program takes time to build, and holds a copy of the weights.

# Tracing, compiling and capturing a CUDA graph all use state that the whole process shares.
_BUILD_LOCK = RLock()


@dataclass
class _Programs:
    """What has been built from one state of the weights."""

    watch: Watch
    ready: dict[CallSignature, Program] = field(default_factory=dict)
    # A new shape first gets the layers' rewrites alone. It is worth compiling if it comes back.
    seen_once: set[CallSignature] = field(default_factory=set)
    refusals: dict[CallSignature, str] = field(default_factory=dict)
    sources: list[Tensor] = field(default_factory=list)  # A function's weights are known by these.


class Dispatcher:
    """Calls `original`, or something faster that computes the same."""

    def __init__(self, original: Any, plans: Sequence[Plan]) -> None:
        self.original = original
        self.plans = [] if all(plan.changes_nothing for plan in plans) else list(plans)
        self._programs: _Programs | None = None
        self._had_hooks = False
        # Calls with these arguments, beside their tensors, are known to keep no state.
        self._stateless = {""}

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own programs."""
        return vars(self) | {"_programs": None}

    def forget(self) -> None:
        """Drops every program. The next call builds one from the original as it is then."""
        self._programs = None

    def adopt(self, program: Program, captured: Captured) -> None:
        """Keeps a program that has been built from the original as it is now, and checked."""
        programs = self._current_programs()
        programs.ready[program.signature] = program
        self._stateless.add(program.signature.structure)
        if not modules_in(self.original):
            programs.sources += captured.sources
            programs.watch = Watch(self.original, programs.sources)

    def prepare(self, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        """Builds the whole plan for a call like this one. Raises ValueError if it does not suit."""
        args, keywords = by_position(self.original, args, keywords)
        tensors, signature = flatten_call(args, keywords)
        self._stateless.add(signature.structure)
        if self.plans and not (plan := nearest_plan(self.plans, tensors)).changes_nothing:
            with _BUILD_LOCK:
                self._build(args, keywords, plan, must_have_layers=True)

    def __call__(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Returns what the original does. It warns if it has to run the original to do so."""
        if not self.plans:
            return self.original(*args, **keywords)
        if keywords:
            args, keywords = by_position(self.original, args, keywords)
        tensors, signature = flatten_call(args, keywords)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return self._run_original(args, keywords, "an input needs a gradient")
        programs = self._programs
        if programs and not self._had_hooks and signature not in programs.seen_once:
            program, watch = programs.ready.get(signature), programs.watch
            # A card works while the host looks for changes, so that looking costs no time.
            early = program(*tensors) if program and program.may_start_early else None
            if program and not (watch.changed() or watch.has_hooks()):
                return early if program.may_start_early else program(*tensors)
        found = self._find_program(args, keywords, tensors, signature)
        if isinstance(found, Program):
            return found(*tensors)
        return self._run_original(args, keywords, found)

    def _find_program(
        self,
        args: Sequence[Any],
        keywords: dict[str, Any],
        tensors: Sequence[Tensor],
        signature: CallSignature,
    ) -> Program | str:
        """Returns a program, or else why there is none. No reason is needed if none is faster."""
        if is_training(self.original):
            self.forget()  # Batch norms update their statistics without a change of version.
            return "the module is in training mode"
        with _BUILD_LOCK:
            programs, plan = self._current_programs(), nearest_plan(self.plans, tensors)
            self._had_hooks = programs.watch.has_hooks()
            if plan.changes_nothing:
                return ""
            if self._had_hooks:
                return "a forward hook is registered on a module inside it"
            if signature in programs.seen_once:
                programs.seen_once.remove(signature)
            elif signature in programs.ready or signature in programs.refusals:
                return programs.ready.get(signature) or programs.refusals[signature]
            elif signature.structure or not plan.was_tuned_for(tensors):
                known = {*programs.ready, *programs.refusals, *programs.seen_once}
                if len(known) >= len(self.plans) + MAX_NEW_SHAPES:
                    return f"it has already been called with {MAX_NEW_SHAPES} new shapes"
                if plan.call_rewrites:
                    programs.seen_once.add(signature)
                    plan = plan._replace(call_rewrites=())
            try:
                return "" if plan.changes_nothing else self._build(args, keywords, plan)
            except Exception as error:  # If the input is at fault, the original will say so.
                programs.seen_once.discard(signature)
                programs.refusals[signature] = first_line(error)
                return programs.ready.get(signature) or programs.refusals[signature]

    def _current_programs(self) -> _Programs:
        programs = self._programs
        if programs is None or programs.watch.changed():
            programs = self._programs = _Programs(Watch(self.original))
        return programs

    def _build(
        self,
        args: Sequence[Any],
        keywords: dict[str, Any],
        plan: Plan,
        must_have_layers: bool = False,
    ) -> Program:
        self._current_programs()  # This notes the state that the program is built from.
        # Building calls the module several times, which must leave no mark on the original.
        module = copy_original(self.original) if modules_in(self.original) else self.original
        with torch.inference_mode(False), torch.no_grad(), without_hooks(module):
            before = Watch(module)
            captured = capture(module, args, keywords)
            if captured.signature.structure not in self._stateless and before.changed():
                raise ValueError("it changes its own state when it is given these arguments")
            if must_have_layers:
                _require_layers(captured, plan)
            program = _checked_program(captured, plan)
        self.adopt(program, captured)
        return program

    def _run_original(self, args: Sequence[Any], keywords: dict[str, Any], reason: str) -> Any:
        programs = self._programs
        was_current = programs and not programs.watch.changed()
        result = self.original(*args, **keywords)
        # What a call writes to its own attributes, such as a cached weight, is no change.
        watch = programs.watch if programs and was_current else None
        if programs and watch and watch.changed() and not watch.weights_changed():
            programs.watch = Watch(self.original, programs.sources)
        if reason:
            message = f"Tuned for inference; this call runs the original, since {reason}."
            warnings.warn(message, stacklevel=6)
        return result


def by_position(
    fn: Any, args: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Makes `module(x=x)` the same call as `module(x)`."""
    with suppress(TypeError, ValueError):  # The call is wrong, or there is no signature.
        forward = fn.forward if isinstance(fn, torch.nn.Module) else fn
        bound = inspect.signature(forward).bind(*args, **keywords)
        return bound.args, bound.kwargs
    return args, keywords


def is_exported(fn: object) -> bool:
    """Returns whether this is an exported program, whose mode is fixed whatever its flag says."""
    return isinstance(fn, torch.fx.GraphModule) and "eval" in vars(fn)


def is_training(fn: object) -> bool:
    """Returns whether a module is in training mode."""
    return bool(getattr(fn, "training", False)) and not is_exported(fn)


def _checked_program(captured: Captured, plan: Plan) -> Program:
    """Builds a plan, or what is left of it without the kernels or the compiler that fail here."""
    program = None
    try:
        program = build_program(captured, plan)
        check_program(program, captured, plan.tolerance)
        return program
    except Exception as error:
        uncompiled = [rewrite for rewrite in plan.call_rewrites if not rewrite.compiles]
        if plan.has_generated_kernels:
            message = "The tuned module runs without its generated kernels. They failed"
            plan = plan._replace(layers=plan.layers_without_kernels)
        elif program is None and len(uncompiled) < len(plan.call_rewrites):
            message = "The tuned module runs uncompiled. Compiling failed"
            plan = plan._replace(call_rewrites=uncompiled)
        else:
            raise
        warnings.warn(f"{message}: {first_line(error)}", stacklevel=2)
    return _checked_program(captured, plan)


def _require_layers(captured: Captured, plan: Plan) -> None:
    planned = {convolution_in(key) for key, steps in plan.layers.items() if steps}
    found = {convolution_in(match.layer.key) for match in find_layers(captured.graph)}
    if missing := planned - found:
        raise ValueError(f"it has no layer {min(missing)}; give the model that was tuned")


def first_line(error: Exception) -> str:
    """Returns the start of an error's message, to be quoted in a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
