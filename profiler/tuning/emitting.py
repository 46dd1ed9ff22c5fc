"""Writes the winning plan as one Python file that needs only torch."""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence

from profiler.measure.accuracy import MAX_TOLERANCE
from profiler.runs.records import Environment
from profiler.runs.tuning import Tuning
from profiler.tuning.bundling import bundle
from profiler.tuning.candidates import rewrites_in
from profiler.tuning.runtime.applying import apply_plan
from profiler.tuning.runtime.capture import tensors_of
from profiler.tuning.runtime.rewrite import CallRewrite, Step, Steps
from profiler.views import units
from profiler.workload.building import name_of_dtype
from profiler.workload.scenario import Workload

_APPLY = '''\
def apply(module, *inputs):
    """Returns the module with these rewrites, on a copy of its weights as they are now."""
    plan = {{{plan}
    }}
    return apply_plan(module, inputs, plan, [{call_rewrites}], tolerance={tolerance:.2g})


# The rest of this file is fuseprof's own code for finding the layers and rewriting them.'''


def emit(
    record: Tuning,
    environment: Environment,
    workload: Workload,
    plan: Mapping[str, Steps],
    call_rewrites: Sequence[CallRewrite],
    tolerance: float,
) -> str:
    """Returns the file's source: what was measured, the plan, and the code that applies it."""
    entries = [
        f"\n        {json.dumps(layer)}: ["
        + "".join(f"\n            {_step_source(step)}," for step in steps)
        + "\n        ],"
        for layer, steps in plan.items()
    ]
    apply = _APPLY.format(
        plan="".join(entries),
        call_rewrites=", ".join(rewrite.name for rewrite in call_rewrites),
        # The file's reference is the original module, which has rounding errors of its own.
        tolerance=min(2 * tolerance, MAX_TOLERANCE),
    )
    functions = [rewrite.transform for steps in plan.values() for rewrite in rewrites_in(steps)]
    modules = [fn.__module__ for fn in (*functions, *(each.transform for each in call_rewrites))]
    library = bundle([apply_plan.__module__, *modules])
    return f"{_header(record, environment, workload)}\n\n\n{apply}\n\n{library}"


def _step_source(step: Step) -> str:
    rewrite, *args = step
    if not args:
        return f"({rewrite.name},)"
    return f"({rewrite.name}, {', '.join(map(json.dumps, args))})"


def _header(record: Tuning, env: Environment, workload: Workload) -> str:
    inputs = ", ".join(
        f"{'x'.join(map(str, x.shape))} {name_of_dtype(x.dtype)}"
        for x in tensors_of(tuple(workload.inputs))
    )
    if workload.autocast:
        inputs += f", under autocast to {workload.autocast}"
    if env.on_gpu:
        setup = f"CUDA {env.cuda}, cuDNN {env.cudnn}, TF32 {'on' if env.tf32 else 'off'}"
    else:
        setup = f"{env.threads} threads"
    measured = (
        f"Measured on {env.device_name or env.device} (torch {env.torch}, {setup}) with inputs "
        f"{inputs}: {units.duration(record.original_us)} became {units.duration(record.tuned_us)}, "
        f"with a relative error of {record.relative_error:.1g}."
    )
    if record.allow:
        measured += f" Layers may run in {record.allow}."
    if any(layer.moved_to_tf32 for layer in record.layers):
        measured += " Some layers moved onto TF32."
    limits = (
        "For inference only. `apply` refuses inputs that give the layers other shapes, and checks "
        "its result once. After that, a call unlike the example goes to the original."
    )
    # Quotes and backslashes are removed, so that no name can end the docstring.
    text = "\n\n".join(
        textwrap.fill(re.sub(r'["\\]', "", units.printable(p)), 100) for p in (measured, limits)
    )
    return (
        f'"""Rewrites that made a call {record.gain:.2f}× as fast, from fuseprof {env.fuseprof}. '
        f"This file needs only torch.\n\n    fast = apply(module.eval(), x)\n    y = fast(x)\n\n"
        f'{text}\n"""'
    )
