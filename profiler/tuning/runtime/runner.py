"""Sends each call of a tuned model to the program for its shapes."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from threading import local
from typing import Any

import msgspec
import torch
from torch import Tensor

from profiler.torch_compat import is_being_traced, is_sharded
from profiler.tuning.copies import modules_of
from profiler.tuning.plan import Plan, Shapes, sorted_shapes
from profiler.tuning.runtime.any_size import any_size_plan
from profiler.tuning.runtime.program import Program
from profiler.tuning.runtime.regions import Function
from profiler.workload.building import tensors_in
from profiler.workload.scenario import Workload

FIRST_CALLS = 3  # A model may set itself up in its first calls, so each of these may capture.

_EXPORT_DROPS_THE_PLAN = (
    "an export or a trace does not keep the plan; save a package with tuned.save('model.pt2')"
)

_thread = local()


class Runner:
    """One plan, applied to one model. `interface` is a further base of that model's class."""

    goes_with_copies = True  # A deep copy or a pickle of the model is tuned too.

    def __init__(self, plan: Plan, interface: type = object) -> None:
        self.plan, self.interface = plan, interface
        self.found: Any = None  # After a search, this is its record and environment as JSON.
        self.examples: list[Workload] = []  # `refresh` prepares these again.
        self.fallbacks = Counter[str]()
        self.classes: dict[tuple[Any, ...], type] = {}
        self.programs: dict[Shapes, Program] = {}
        self._uncompiled: dict[object, Program] = {}
        self._first_calls_left: dict[Shapes, int] = {}
        self._last_shapes: Shapes | None = None
        self.only_any_size = False  # While this is set, even an example runs as any other size.
        self._start()

    def __deepcopy__(self, memo: object) -> "Runner":
        """A copy builds its own programs."""
        copy = Runner(self.plan, self.interface)
        copy.found, copy.examples = self.found, self.examples
        return copy

    def reset(self) -> None:
        """Drops what was compiled and captured."""
        for program in self.programs.values():
            program.tracer.release()
        self.programs.clear()
        self._uncompiled.clear()
        self.any_size.release_graphs()
        self._start()

    def _start(self) -> None:
        self._warned = set[str]()
        self._has_served = self._sizes_vary = False
        plan = any_size_plan(self.plan)
        self.any_size = Program(plan, self.plan.training, self.fall_back, any_size=True)
        plan = plan.without_call_rewrites()
        self._any_size_uncompiled = Program(plan, self.plan.training, self.fall_back, any_size=True)
        for example in self.plan.examples:
            self.use(Program(example, self.plan.training, self.fall_back))

    def close(self) -> None:
        """Frees its GPU memory. The runner may outlive its model, since torch keeps the class."""
        self.reset()
        self.examples = []

    def adopt(self, programs: Iterable[Program], any_size: Program | None) -> None:
        """Starts afresh with these programs of a search, and frees what its other tries built."""
        self.programs.clear()
        self.reset()
        self.fallbacks.clear()
        for program in programs:
            program.tracer.release(keep=program.plan)
            self.use(program)
        if any_size:
            self.any_size, any_size.on_fallback = any_size, self.fall_back

    def use(self, program: Program) -> None:
        """Gives one example's calls to a program. The next few of them may capture CUDA graphs."""
        program.on_fallback = self.fall_back
        self.programs[program.plan.input_shapes] = program
        self._first_calls_left[program.plan.input_shapes] = FIRST_CALLS

    def __call__(
        self, function: Function, module: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        """Returns `function(module, *args, **keywords)`."""
        if is_being_traced():
            if torch.compiler.is_exporting() or torch.jit.is_tracing():
                self.fall_back("as written", _EXPORT_DROPS_THE_PLAN)
            else:
                self.fall_back("as written", "a tracer or a transform needs every op", warn=False)
            return function(module, *args, **keywords)
        tensors = tensors_in([*args, *keywords.values()])
        shapes = sorted_shapes(() if x.is_nested else x.shape for x in tensors)
        program = self.any_size if self.only_any_size else self._program_for(shapes)
        self._last_shapes, is_nested = shapes, getattr(_thread, "is_inside", False)
        _thread.is_inside = True
        try:
            if program.plan.call_rewrites and (is_nested or self._is_other_pass(module, tensors)):
                return program.uncompiled(function, module, *args, **keywords)
            program.may_capture = self._is_first_call(shapes, module)
            return program(function, module, args, keywords)
        finally:
            _thread.is_inside, program.may_capture = is_nested, False

    def fall_back(self, how: str, why: str, warn: bool = True) -> None:
        """Counts a call that runs in a slower way than the plan says, and warns of it once."""
        self.fallbacks[text := f"{how}, since {why}"] += 1
        if warn and text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"The tuned model runs {text}.", stacklevel=2)

    def _is_first_call(self, shapes: Shapes, module: Any) -> bool:
        if not self._first_calls_left.get(shapes):
            return False
        self._first_calls_left[shapes] -= 1
        # FSDP frees the weights between the two passes.
        return not any(is_sharded(it) for root in modules_of(module) for it in root.modules())

    def _is_other_pass(self, module: Any, tensors: Sequence[Tensor]) -> bool:
        """Returns whether a training plan meets inference, or the reverse."""
        if self.plan.training or not torch.is_grad_enabled():
            return self.plan.training and not torch.is_grad_enabled()
        # This only saves Dynamo some work, since each graph is asked too. So one weight will do.
        weights = module.parameters() if isinstance(module, torch.nn.Module) else iter(())
        if not any(x.requires_grad for x in (*tensors, *islice(weights, 1))):
            return False
        self.fall_back("uncompiled", "the call needs gradients; use torch.no_grad() for inference")
        return True

    def _program_for(self, shapes: Shapes) -> Program:
        if program := self.programs.get(shapes):
            self._has_served = True
            return self.any_size if program.plan.uses_any_size else program
        if self.plan.training:
            self._make_room()
        if self.plan.any_size:
            # Dynamo treats a size of 1 apart, and only a batch of 1 has been compiled ahead.
            usual = max(_ones_in(it.input_shapes) for it in self.plan.examples)
            return self._any_size_uncompiled if _ones_in(shapes) > usual else self.any_size
        return self._for_unannounced(shapes)

    def _for_unannounced(self, shapes: Shapes) -> Program:
        """A lone call of another size, such as an epoch's last, is not worth compiling for."""
        nearest, last = self.plan.nearest(shapes), self._last_shapes
        follows_another = last is not None and last not in self.programs
        if nearest.call_rewrites and shapes == last and not (self._has_served or self._sizes_vary):
            # The plan was made for other inputs, or for one layer, so these take their place.
            plan = msgspec.structs.replace(nearest.without_cuda_graph(), input_shapes=shapes)
            self.use(Program(plan, self.plan.training, self.fall_back))
            self._has_served = True
            return self.programs[shapes]
        if self.any_size.plan.call_rewrites and (follows_another or self._sizes_vary):
            self._sizes_vary = True
            return self.any_size
        if nearest.call_rewrites:
            self.fall_back("uncompiled", "its inputs have shapes that it was not tuned for", False)
        if nearest.input_shapes not in self._uncompiled:
            plan = nearest.without_call_rewrites()
            self._uncompiled[nearest.input_shapes] = Program(
                plan, self.plan.training, self.fall_back
            )
        return self._uncompiled[nearest.input_shapes]

    def _make_room(self) -> None:
        """Frees the CUDA graphs if a step of another size might not fit beside them."""
        for program in self.programs.values():
            held = [it.pool_bytes for each in program.graphed for it in each.graphs.values()]
            if held and torch.cuda.mem_get_info()[0] < 2 * sum(held):
                program.release_graphs()


def _ones_in(shapes: Shapes) -> int:
    return sum(shape[1:].count(1) for shape in shapes)
