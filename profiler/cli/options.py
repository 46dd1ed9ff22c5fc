"""Options that several commands share, each declared once."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from profiler.cli.output import Depth, FormatName, FullNames, RangeName, top_option
from profiler.errors import InputError, check_seconds, unknown
from profiler.jobs.placement import Placement
from profiler.runs.records import Settings
from profiler.runs.tuning import Allowed
from profiler.units import printable
from profiler.views.run_page import RunBy
from profiler.workload.sources.input_text import dtype_name, parse_inputs

ROWS = 6

Values = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=V[,V…]", help="Values of a parameter. May be repeated."),
]
Backward = Annotated[
    bool, typer.Option("--backward", help="A training step: forward and backward.")
]
Variants = Annotated[
    str, typer.Option(metavar="A,B", help="Only these variants.", show_default=False)
]


@dataclass
class Measuring:
    """The options of every command that measures."""

    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="Where to run.")] = "auto"
    cudnn_benchmark: Annotated[
        bool, typer.Option("--cudnn-benchmark", help="Let cuDNN time its kernels and choose.")
    ] = False
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Only cuDNN's deterministic kernels.")
    ] = False
    tf32: Annotated[
        Literal["on", "off"] | None,
        typer.Option(help="TF32 for convolutions and matrix products. [default: torch's]"),
    ] = None
    threads: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=4096, help="CPU threads. [default: torch's]"),
    ] = None
    cold: Annotated[bool, typer.Option("--cold", help="Flush the cache before each call.")] = False
    recompile: Annotated[
        bool,
        typer.Option("--recompile", help="Time a new batch size in every variant, even compile."),
    ] = False
    counters: Annotated[
        bool,
        typer.Option("--counters", help="Run the costliest kernels under Nsight Compute as well."),
    ] = False
    tune: Annotated[
        bool, typer.Option("--tune", help="Search for exact rewrites, and write the winner out.")
    ] = False
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="float16|bfloat16|fft",
            help="With --tune, also tune with these inexact rewrites. Repeatable.",
        ),
    ] = None
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="For tuning each case. [default: room to compile on a GPU; 20 to 120 on a CPU]",
        ),
    ] = None
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="SHAPE…", help="With --tune, also tune for these inputs. Repeatable."),
    ] = None
    package: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.pt2", help="With --tune, write a package that needs only torch."
        ),
    ] = None
    max_time: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="The longest to sample a noisy case. [default: 3; 0.08 in a sweep]",
        ),
    ] = None
    processes: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=100,
            help="Time each case in this many processes. "
            "[default: 3 to 5 on a CPU; 1 on a GPU or in a sweep]",
        ),
    ] = None
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Give up on a case after this long.")
    ] = Placement.timeout_s
    gpus: Annotated[
        str, typer.Option(metavar="0,1,…", help="One worker on each card.", show_default=False)
    ] = ""
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="One worker on each card of a cluster.")
    ] = None
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="DIR", help="The run folder. [default: new, in traces/]"
        ),
    ] = None

    def settings(self, graph: bool) -> Settings:
        """Checks the options that a run records, and returns them."""
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", self.device):
            raise unknown("device", self.device, ["auto", "cpu", "cuda", "cuda:N"])
        for name in ("allow", "budget", "also", "package"):
            if getattr(self, name) is not None and not self.tune:
                raise InputError(f"--{name} is for tuning. Add --tune.")
        also = tuple(" ".join(map(str, parse_inputs(text))) for text in self.also or ())
        if self.package and not (
            self.package.suffix == ".pt2" and self.package.resolve().parent.is_dir()
        ):
            raise InputError(
                f"--package takes a .pt2 file in a folder that exists, not {self.package}."
            )
        check_seconds("--max-time", self.max_time)
        check_seconds("--timeout", self.timeout)
        check_seconds("--budget", self.budget)
        return Settings(
            device=self.device,
            cudnn_benchmark=self.cudnn_benchmark or None,
            deterministic=self.deterministic or None,
            tf32=None if self.tf32 is None else self.tf32 == "on",
            threads=self.threads,
            max_time=self.max_time,
            cold=self.cold,
            graph=graph,
            recompile=self.recompile,
            tune=self.tune,
            package=bool(self.package),
            allow=Allowed.of(*self.allow or ()).text,
            budget=self.budget,
            processes=self.processes,
            also=also or None,
            counters=self.counters,
        )

    def placement(self) -> Placement:
        """Checks the options that say where the cases run, and returns them."""
        words = split(self.gpus)
        gpus = [int(word) for word in words if re.fullmatch("[0-9]{1,4}", word)]
        if len(set(gpus)) < len(words) or (self.gpus and not gpus):
            raise InputError(f"--gpus takes distinct card numbers, such as 0,1, not {self.gpus!r}.")
        if gpus and self.ray is not None:
            raise InputError("Give --gpus or --ray, not both. Ray uses every card of its cluster.")
        if (gpus and self.device == "cpu") or ((gpus or self.ray) and ":" in self.device):
            raise InputError(
                f"--{'gpus' if gpus else 'ray'} picks the devices. Leave out --device."
            )
        return Placement(gpus, self.ray, self.timeout)


@dataclass
class Running:
    """How a layer or a model is run. Each value may be a list, such as float32,float16."""

    dtype: Annotated[
        str,
        typer.Option(
            metavar="TYPE", help="Of weights and inputs. [default: its own]", show_default=False
        ),
    ] = ""
    autocast: Annotated[
        str,
        typer.Option(metavar="float16|bfloat16", help="Run under autocast.", show_default=False),
    ] = ""
    layout: Annotated[
        str,
        typer.Option(
            metavar="contiguous|channels_last", help="Of weights and inputs.", show_default=False
        ),
    ] = ""
    backward: Backward = False

    def values(self) -> dict[str, list[str]]:
        """Returns these options as values of the parameters of a layer or a model."""
        values = {
            "dtype": [dtype_name(word) for word in split(self.dtype)],
            "autocast": [
                word if word == "off" else dtype_name(word) for word in split(self.autocast)
            ],
            "layout": split(self.layout),
            "pass": ["forward_backward"] if self.backward else [],
        }
        return {name: given for name, given in values.items() if given}


@dataclass
class Showing:
    """The options that say how a run is printed."""

    by: Annotated[
        RunBy, typer.Option(help="A summary of the cases, or one of each case's tables.")
    ] = "case"
    top: Annotated[int | None, top_option(ROWS)] = None
    depth: Depth = None
    range_name: RangeName = ""
    full_names: FullNames = False
    graph: Annotated[bool, typer.Option("--graph", help="Print the graph that the JIT ran.")] = (
        False
    )
    format: Annotated[
        Literal[FormatName, "classic"], typer.Option("--format", help="How to print the results.")
    ] = "table"


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads each argument that is a dataclass into one option for each of its fields."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in fields[name]})
        command(**given)

    flat = [
        each.replace(kind=each.KEYWORD_ONLY)
        for parameter in parameters
        for each in (fields[parameter.name].values() if parameter.name in groups else [parameter])
    ]
    spread.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return spread


def parse_values(assignments: list[str] | None) -> dict[str, list[str]]:
    """Parses each `--set KEY=A,B` into a list of values for that key."""
    values: dict[str, list[str]] = {}
    for assignment in assignments or []:
        name, _, given = assignment.partition("=")
        if not name.strip() or not split(given):
            raise InputError(f"--set takes KEY=VALUE, such as kernel=3,5, not {assignment!r}.")
        values.setdefault(name.strip(), []).extend(split(given))
    return values


def split(text: str) -> list[str]:
    """Splits a comma-separated option into its words."""
    return [printable(word.strip()) for word in text.split(",") if word.strip()]
