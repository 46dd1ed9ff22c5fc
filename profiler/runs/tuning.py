"""What tuning found, as a run records it. docs/formats.md describes each key."""

from typing import Literal, NamedTuple

import msgspec

from profiler.errors import InputError, unknown

ANY_SIZE = "sizes that vary"  # This stands for the inputs of the search between the examples.

_DTYPES, _INEXACT_REWRITES = ("float16", "bfloat16"), ("fft",)


class Allowed(NamedTuple):
    """What a search may use beyond the exact rewrites."""

    dtype: str | None = None
    rewrites: tuple[str, ...] = ()

    @classmethod
    def of(cls, *texts: str | None) -> "Allowed":
        """Reads names that are separated by commas. Raises InputError for any other."""
        names = {name.strip() for text in texts if text is not None for name in text.split(",")}
        if others := names - {*_DTYPES, *_INEXACT_REWRITES}:
            raise unknown("value for allow", min(others), [*_DTYPES, *_INEXACT_REWRITES])
        if names >= {*_DTYPES}:
            raise InputError("Allow float16 or bfloat16, not both.")
        dtype = next((name for name in _DTYPES if name in names), None)
        return cls(dtype, tuple(name for name in _INEXACT_REWRITES if name in names))

    @property
    def text(self) -> str | None:
        """The form that a run records."""
        return ",".join(filter(None, [self.dtype, *self.rewrites])) or None


def plan_name(python_file: str) -> str:
    """Returns the name of the JSON that goes with a file such as tuned_002.py."""
    return f"plan{python_file.removeprefix('tuned').removesuffix('.py')}.json"


class Try(msgspec.Struct, kw_only=True):
    """One candidate that was tried, on one distinct layer or on the whole call."""

    layer: str | None
    rewrites: list[str]
    outcome: Literal["won", "slower", "wrong", "failed"] = "failed"
    reason: str | None = None
    time_us: float | None = None  # For a layer, this leaves out its conversions.
    converted_us: float | None = None  # This includes converting from the original layout and back.
    relative_error: float | None = None
    bare_us: float | None = None  # This also leaves out the epilogue, which a compiler would fuse.
    new_size_us: float | None = None  # Where sizes vary, this is a first call at a new one.
    example: str | None = None  # The inputs, if this try is for a further example.

    @property
    def key(self) -> tuple[str | None, ...]:
        """What identifies this try within a search."""
        return self.example, self.layer, *self.rewrites


class TunedLayer(msgspec.Struct, kw_only=True):
    """The rewrites that one distinct layer got, and its time before and after."""

    layer: str
    count: int
    rewrites: list[str]
    original_us: float | None
    tuned_us: float | None
    relative_error: float | None
    moved_to_tf32: bool


class UntunedLayer(msgspec.Struct, kw_only=True):
    """Convolutions that no rewrite could reach."""

    layer: str
    count: int
    reason: str


class Tuning(msgspec.Struct, kw_only=True):
    """The record of the search for one example."""

    allow: str | None
    budget_s: float
    seconds: float = 0
    kept_original: bool = True
    rewrites: list[str] = []  # These apply to the whole call.
    layers: list[TunedLayer] = []
    # These four compare the best candidate with the original, timed in turns.
    original_us: float | None = None
    tuned_us: float | None = None
    gain: float | None = None
    noise: float | None = None
    original_memory_bytes: int | None = None
    tuned_memory_bytes: int | None = None
    relative_error: float | None = None
    reference: str | None = None
    tries: list[Try] = []
    untried: int = 0
    notes: list[str] = []
    file: str | None = None
    inputs: str | None = None
    recipe_us: float | None = None  # The expert's recipe, if it was tried and is right.
    recipe_compile_s: float | None = None
    stopped: str | None = None  # Why the budget ended the search before its tries.
    also: list["Tuning"] = []  # The searches for the further examples.
    training: bool = False  # The call is a training step, and each layer is one pass of a layer.
    # These are the forward pass's part of a step.
    original_forward_us: float | None = None
    tuned_forward_us: float | None = None
    live_weights: bool = False  # Without this, a plan for inference and its recipe froze them.
    plan: str | None = None  # The file that holds the plan as JSON.
    compile_s: float | None = None  # Inductor took this long for the winner.
    weights_us: float | None = None  # Each call spends this long on preparing the weights.
    left_as_written: list[UntunedLayer] = []
    fallbacks: dict[str, int] = {}  # These count the user's calls that ran in a slower way.
    single_layers: bool = False  # There was no memory for whole calls, so none was timed.
    package: str | None = None  # Under --package, this is that file in the run folder.
    why_no_package: str | None = None
    # This is the search for the sizes between the examples'. Its times are at a known size, and
    # its `gain` is at a new one unless there are few sizes.
    any_size: "Tuning | None" = None
    original_new_size_us: float | None = None
    tuned_new_size_us: float | None = None
    blocks: dict[str, int] = {}  # This counts the blocks in a call, by the rewrites that won.

    @property
    def searches(self) -> list["Tuning"]:
        """This search, and those for the further examples and for the sizes between them."""
        return [self, *self.also, *filter(None, [self.any_size])]

    @property
    def used(self) -> list[str]:
        """The name of each rewrite that won somewhere."""
        steps = [step.split()[0] for layer in self.layers for step in layer.rewrites]
        return list(dict.fromkeys([*self.blocks, *steps, *self.rewrites]))


class TunedModule(msgspec.Struct, kw_only=True):
    """One module of a script that was to get a plan."""

    name: str
    is_variable: bool  # The name is the script's own. Otherwise it begins with a class's.
    type: str
    training: bool
    tuning: Tuning | None = None  # A module that was given another's plan has no search.
    reason: str | None = None  # This says why it got no plan.


class ScriptTuning(msgspec.Struct, kw_only=True):
    """What `run --tune` or `run --plan` did in a script."""

    outcome: Literal["pending", "faster", "as written", "planned"] = "pending"
    reason: str | None = None  # This says why it went on as written.
    modules: list[TunedModule] = []
    plan: str | None = None
    seconds: float | None = None  # The searches took this long.
    step_us: float | None = None  # This is the median of `samples` steps with the plan.
    samples: int | None = None
    # The outcome follows these two. They are medians, or means if a costly step comes round.
    before_us: float | None = None
    after_us: float | None = None
    is_mean: bool = False
    data_wait_us: float | None = None  # This is set if a step with the plan waits long for data.
