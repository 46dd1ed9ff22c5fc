"""TorchScript: a scripted workload, and one that is also frozen and optimised for inference."""

from functools import partial

from profiler.backends.interface import Backend, Prepared, Target
from profiler.backends.torchscript.graph_reader import Freezing, read_executed_graph
from profiler.backends.torchscript.scripting import script_or_trace
from profiler.torch_compat import inline_jit_calls, jit_freeze, jit_optimize_for_inference
from profiler.workload.passes import call_of
from profiler.workload.scenario import Skip, Workload

_OWN_AUTOCAST = (
    "TorchScript autocasts by rules of its own, which keep ops such as norms in float32, so it "
    "does other work than eager. Use --dtype in place of --autocast"
)


def prepare_scripted(workload: Workload, target: Target) -> Prepared:
    """Scripts the workload, or traces it if scripting fails and the target allows that."""
    scripted = script_or_trace(workload, target.may_trace)
    return Prepared(
        call_of(scripted.module, workload),
        shape_generic_fn=None if scripted.traced else scripted.module,
        module_copy=scripted.module,
        notes=scripted.notes,
        why_other_dtypes=_OWN_AUTOCAST if workload.autocast else None,
        with_modules=True,
        read_graph=partial(read_executed_graph, scripted.module, workload, target.device),
    )


def prepare_frozen(workload: Workload, target: Target) -> Prepared:
    """Scripts the workload, freezes it, and runs `optimize_for_inference` on it."""
    if workload.pass_:
        raise Skip("freezing is for inference")
    scripted = script_or_trace(workload, target.may_trace)
    # Freezing deletes the methods that it inlines, but its nodes go on pointing at them, so
    # building an error's traceback would crash. Methods that were inlined earlier stay alive.
    inline_jit_calls(scripted.module)
    module = jit_freeze(scripted.module.eval())
    freezing = Freezing.record(scripted.module, module)
    notes = scripted.notes
    if workload.autocast:
        notes = [*notes, "It leaves out optimize_for_inference, whose ops ignore autocast."]
    else:
        module = jit_optimize_for_inference(module)
    # `with_modules` stays off. A frozen module has lost some of its module names, and asking for
    # them can crash the process if the module was frozen elsewhere.
    return Prepared(
        call_of(module, workload),
        shape_generic_fn=None if scripted.traced else module,
        module_copy=module,
        notes=notes,
        why_other_dtypes=_OWN_AUTOCAST if workload.autocast else None,
        read_graph=partial(read_executed_graph, module, workload, target.device, freezing),
    )


BACKENDS = [
    Backend(name="script", prepare_fn=prepare_scripted, order=10),
    Backend(name="frozen", prepare_fn=prepare_frozen, order=20),
]
