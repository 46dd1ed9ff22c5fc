"""Writes the winner as one Python file: what was measured, and how to apply the plan."""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence

from profiler.runs.records import Environment
from profiler.runs.tuning import Tuning
from profiler.tuning.bundling import bundled
from profiler.tuning.candidates import Steps
from profiler.tuning.runtime.applying import Wrapper
from profiler.tuning.runtime.capture import tensors_of
from profiler.views import units
from profiler.workload.scenario import Workload

_APPLY = '''\
def apply(module, *inputs):
    """The module with these rewrites, on a copy of its weights as they are now."""
    plan = {{{plan}
    }}
    return rewrite(module, inputs, plan, wrappers=[{wrappers}], tolerance={tolerance:.2g})'''


def emit(
    record: Tuning,
    environment: Environment,
    workload: Workload,
    plan: Mapping[str, Steps],
    wrappers: Sequence[Wrapper],
    tolerance: float,
) -> str:
    entries = [
        f"\n        {json.dumps(layer)}: ["
        + "".join(f"\n            {_step(step)}," for step in steps)
        + "\n        ],"
        for layer, steps in plan.items()
    ]
    apply = _APPLY.format(
        plan="".join(entries),
        wrappers=", ".join(wrapper.__name__ for wrapper in wrappers),
        tolerance=2 * tolerance,  # there it is held against the original, which rounds as well
    )
    return f"{_header(record, environment, workload)}\n\n{bundled(apply)}"


def _step(step: tuple[object, ...]) -> str:
    words = [getattr(part, "__name__", None) or json.dumps(part) for part in step]
    return f"({', '.join(words)}{',' * (len(words) == 1)})"


def _header(record: Tuning, env: Environment, workload: Workload) -> str:
    inputs = ", ".join(
        f"{'x'.join(map(str, x.shape))} {str(x.dtype).removeprefix('torch.')}"
        for x in tensors_of(tuple(workload.inputs))
    )
    on_gpu = [f"CUDA {env.cuda}", f"cuDNN {env.cudnn}", f"TF32 {'on' if env.tf32 else 'off'}"]
    facts = [f"torch {env.torch}", *(on_gpu if env.on_gpu else [f"{env.threads} threads"])]
    paragraphs = [
        f"Measured on {env.device_name or env.device} ({', '.join(facts)}) with inputs {inputs}"
        + f", under autocast to {workload.autocast}" * bool(workload.autocast)
        + f": {units.duration(record.original_us)} became {units.duration(record.tuned_us)}, with "
        f"a relative error of {record.relative_error:.1g}."
        + f" Layers may run in {record.allow}." * bool(record.allow)
        + " Some layers moved onto TF32." * any(layer.moved_to_tf32 for layer in record.layers),
        "For inference only. `apply` refuses inputs that give the layers other shapes, and checks "
        "its result once. After that, a call unlike the example goes to the original.",
    ]
    text = "\n\n".join(
        textwrap.fill(re.sub(r'["\\]', "", units.printable(p)), 100) for p in paragraphs
    )
    return (
        f'"""Rewrites that made a call {record.gain:.2f}× as fast, from fuseprof {env.fuseprof}. '
        f"This file needs only torch.\n\n    fast = apply(module.eval(), x)\n    y = fast(x)\n\n"
        f'{text}\n"""'
    )
