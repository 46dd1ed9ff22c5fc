"""What tuning found: the verdict, each layer's rewrites, and why the other tries lost."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import inf

from profiler import units
from profiler.runs.records import EAGER, Case, case_key
from profiler.runs.tuning import ANY_SIZE, Allowed, Try, TunedLayer, Tuning
from profiler.views.blocks import Block, Code, Column, Heading, Line, Table
from profiler.views.tables import Detail

_NOTABLE_MEMORY = 1.02


def measured_gain(case: Case, cases: Sequence[Case]) -> float | None:
    """Returns a tuned case's gain by the run's own medians, if the run has the eager case too."""
    eager_us = next((it.median_us for it in cases if it.key == case_key(case.params, EAGER)), None)
    return eager_us / case.median_us if eager_us and case.median_us else None


def tuning_blocks(
    tuning: Tuning, name: str, detail: Detail, summary: bool, gain: float | None = None
) -> list[Block]:
    """Returns the result for each example. A summary lists only the first tries that lost.

    `gain` is the first example's `measured_gain`. The page then has no second figure from the race.
    """
    blocks: list[Block] = []
    for search in tuning.searches:
        title = f"{name}, for {search.inputs}" if tuning.also or search.inputs == ANY_SIZE else name
        blocks += _example_blocks(
            search, title, detail, summary, gain if search is tuning else None
        )
    if tuning.file:
        module = "module" if tuning.training else "module.eval()"
        use = f"from {tuning.file.removesuffix('.py')} import apply\nfast = apply({module}, x)"
        if tuning.plan:
            use = f'profiler.apply({module}, "{tuning.plan}", x)'
        blocks.append(
            Code(use, f"To use it, copy {tuning.plan or tuning.file} from the run folder")
        )
    return blocks


def _example_blocks(
    tuning: Tuning, name: str, detail: Detail, summary: bool, gain: float | None
) -> list[Block]:
    blocks: list[Block] = [Heading(f"{name}:", _verdict(tuning, gain))]
    if gain and tuning.recipe_us and not tuning.kept_original:
        blocks.append(Line(f"In the search it ran at {_over_recipe(tuning)} the recipe's speed."))
    elif tuning.recipe_us and tuning.original_us:
        blocks.append(_side_by_side(tuning, tuning.original_us, tuning.recipe_us))
    blocks += _step_table(tuning) + _sizes_table(tuning)
    blocks += [Line(text, "plain") for text in _costs(tuning)]
    purpose = "For training" if tuning.training else "For inference, under no_grad"
    search = f"{purpose}. {len(tuning.tries)} tries took {units.rough_time(tuning.seconds)}."
    if tuning.untried:
        search += f" The budget of {tuning.budget_s:.3g} s left {tuning.untried} more untried."
    blocks += map(Line, [search, *tuning.notes, *_exceptions(tuning, detail)])
    layers = sorted(tuning.layers, key=lambda layer: -layer.count * (layer.original_us or 0))
    if layers:
        blocks.append(_layers(layers[: detail.top], tuning.training))
    if summary:
        tries = [each for each in _costliest_first(tuning.tries) if each.outcome != "won"]
        tries.sort(key=lambda each: each.outcome == "slower")
        if lost := Counter(each.outcome for each in tries):
            counts = ", ".join(f"{count} {outcome}" for outcome, count in lost.items())
            blocks.append(_tries(tries[: detail.top], tuning, f"Tries that lost: {counts}"))
        if detail.top and max(len(tries), len(layers)) > detail.top:
            blocks.append(Line("--by tuning --top 0 lists every layer and try."))
    elif tuning.tries:
        blocks.append(_tries(_costliest_first(tuning.tries), tuning, "Tries"))
    return blocks


def _exceptions(tuning: Tuning, detail: Detail) -> list[str]:
    """Names the convolutions and the calls that did not get the plan."""
    left = tuning.left_as_written
    lines = [f"Left as written: {it.count} of {it.layer}, since {it.reason}." for it in left]
    if detail.top and len(lines) > detail.top:
        lines[detail.top :] = [f"{len(lines) - detail.top} more layers were left as written."]
    calls = tuning.fallbacks.items()
    return lines + [f"{units.plural(count, 'call')} ran {text}." for text, count in calls]


def _side_by_side(tuning: Tuning, eager_us: float, recipe_us: float) -> Table:
    times = {"eager": eager_us, "the recipe": recipe_us}
    freezing = "" if tuning.training or tuning.live_weights else "freezing, "
    if tuning.tuned_us and not tuning.kept_original:
        times["tuned"] = tuning.tuned_us
    return Table(
        [
            Column("way", [*times], "text"),
            Column("time", [units.duration(each) for each in times.values()]),
            Column("over eager", [f"{eager_us / each:.2f}×" for each in times.values()]),
            Column("over the recipe", [f"{recipe_us / each:.2f}×" for each in times.values()]),
        ],
        f"The recipe is channels last, {freezing}torch.compile and, on a GPU, a CUDA graph",
    )


def _sizes_table(tuning: Tuning) -> list[Block]:
    if tuning.inputs != ANY_SIZE or not tuning.original_us:
        return []
    new_us = tuning.original_new_size_us, tuning.tuned_new_size_us
    columns = [
        Column("call", ["original", "the best try" if tuning.kept_original else "tuned"], "text"),
        Column("at a new size", [*map(units.duration, new_us)]),
        Column("at a known one", [*map(units.duration, (tuning.original_us, tuning.tuned_us))]),
    ]
    return [Table(columns, "Near the middle of the examples' sizes")]


def _step_table(tuning: Tuning) -> list[Block]:
    """Sets a training step's two passes and its memory side by side, before and after."""
    steps_us = tuning.original_us, tuning.tuned_us
    forwards_us = tuning.original_forward_us, tuning.tuned_forward_us
    if not all((*steps_us, *forwards_us)):
        return []
    rests_us = [(a or 0) - (b or 0) for a, b in zip(steps_us, forwards_us, strict=True)]
    memory = tuning.original_memory_bytes, tuning.tuned_memory_bytes
    columns = [
        Column("step", ["original", "tuned"], "text"),
        Column("forward", [*map(units.duration, forwards_us)]),
        Column("backward", [units.duration(each if each > 0 else None) for each in rests_us]),
        Column("peak memory", [*map(units.size, memory)]),
    ]
    return [Table(columns, "Forward is timed alone, and backward is the rest of the step")]


def gains_table(cases: Sequence[Case], name: Callable[[Case], str], detail: Detail) -> list[Block]:
    """Returns one row for each tuned case of a run, the largest gain first."""
    tuned = [(case, case.tuning) for case in cases if case.tuning]
    gains = {case.key: measured_gain(case, cases) or it.gain or 0 for case, it in tuned}
    shown = sorted(tuned, key=lambda pair: -gains[pair[0].key])[: detail.top]
    columns = [
        Column("case", [name(case) for case, _ in shown], "text"),
        Column(
            "gain",
            ["none" if it.kept_original else f"{gains[case.key]:.2f}×" for case, it in shown],
        ),
        *(
            [Column("over the recipe", [_over_recipe(it) for _, it in shown])]
            if any(it.recipe_us for _, it in shown)
            else []
        ),
        Column("rewrites", [", ".join(it.used) + _on_tf32(it.layers) for _, it in shown], "text"),
        Column("file", [it.file or "" for _, it in shown], "word", spare=1),
    ]
    more = f"{len(tuned) - len(shown)} more. " if len(shown) < len(tuned) else ""
    purpose = "training" if any(it.training for _, it in tuned) else "inference"
    caption = f"Tuned against the original, for {purpose}"
    tries = "Pick a case for its tries." if detail.in_browser else "--by tuning lists the tries."
    return [Table(columns, caption), Line(more + tries)] if tuned else []


def _over_recipe(tuning: Tuning) -> str:
    time_us = tuning.original_us if tuning.kept_original else tuning.tuned_us
    return f"{tuning.recipe_us / time_us:.2f}×" if tuning.recipe_us and time_us else units.UNKNOWN


def _costliest_first(tries: list[Try]) -> list[Try]:
    """Puts the whole call's tries first, and then each layer's, the fastest first."""
    costs = {each.layer: each.time_us or 0 for each in tries if not each.rewrites} | {None: inf}
    return sorted(tries, key=lambda t: (-costs.get(t.layer, 0), t.layer, t.time_us or inf))


def _verdict(tuning: Tuning, gain: float | None) -> str:
    if tuning.stopped:
        return f"the original is kept, since {tuning.stopped}. Raise the budget"
    if tuning.single_layers and not tuning.kept_original:
        return "there was no memory for whole calls, so each layer was checked and timed alone"
    if tuning.gain is None and tuning.untried:
        return "the budget ended before a rewrite helped, so the original is kept. Raise the budget"
    if tuning.gain is None:
        return "no rewrite that was tried helps, so the original is kept"
    if tuning.inputs == ANY_SIZE:
        won = f"{tuning.gain:.2f}× as fast as the original"
        return "no rewrite that holds at any size helps" if tuning.kept_original else won
    times = f"{units.duration(tuning.original_us)} → {units.duration(tuning.tuned_us)}"
    race = f"{times} in turns, noise {units.percent(tuning.noise)}"
    if tuning.kept_original:
        return f"no gain beyond the noise, so the original is kept (the best try: {race})"
    if gain:
        return f"{gain:.2f}× as fast as the original, by the medians of this run"
    return f"{tuning.gain:.2f}× as fast as the original ({race})"


def _costs(tuning: Tuning) -> list[str]:
    if tuning.kept_original or tuning.single_layers:
        return []
    memory = " → ".join(map(units.size, [tuning.original_memory_bytes, tuning.tuned_memory_bytes]))
    memory = f"Peak memory {memory}. " if tuning.inputs != ANY_SIZE else ""
    against = "the original" if tuning.reference in (None, "original") else tuning.reference
    if tuning.relative_error is None:
        lines = [memory.strip()] if memory else []
    elif tuning.training:
        lines = [
            *_more_memory(tuning.original_memory_bytes, tuning.tuned_memory_bytes),
            f"Outputs, gradients and buffers have a median error of {tuning.relative_error:.2g} "
            f"against {against}, on the example and fresh inputs.",
        ]
    else:
        lines = [
            f"{memory}Relative error {tuning.relative_error:.2g} against {against}, "
            f"on {'the example and ' if tuning.inputs else ''}fresh inputs."
        ]
    if tuning.rewrites:
        lines.append(f"The whole call: {', '.join(tuning.rewrites)}.")
    if tuning.blocks:
        counts = (
            f"{name} on {units.plural(count, 'block')}" for name, count in tuning.blocks.items()
        )
        lines.append(f"Several ops at once: {', '.join(counts)}.")
    if tuning.weights_us:
        lines.append(
            f"Preparing the live weights takes {units.duration(tuning.weights_us)} a call."
        )
    dtype = Allowed.of(tuning.allow).dtype
    if lowered := _count(tuning.layers, lambda it: f"lower_precision {dtype}" in it.rewrites):
        lines.append(f"Lower precision: {dtype} in {lowered}.")
    if tuning.allow and (spectra := _count(tuning.layers, lambda it: "fft" in it.rewrites)):
        lines.append(f"Not exact: fft in {spectra}. Its error follows the whole image.")
    if moved := _count(tuning.layers, lambda layer: layer.moved_to_tf32):
        lines.append(f"Moved from float32 onto TF32: {moved}. --tf32 off forbids that.")
    return lines


def _more_memory(before: int | None, after: int | None) -> list[str]:
    if not (before and after and after > _NOTABLE_MEMORY * before):
        return []
    more = f"{units.size(after - before)} ({units.percent(after / before - 1)})"
    return [f"The tuned step needs {more} more memory, which can cost you batch size."]


def _count(layers: list[TunedLayer], holds: Callable[[TunedLayer], bool]) -> str:
    count = sum(layer.count for layer in layers if holds(layer))
    return f"{count} of {sum(layer.count for layer in layers)} layers" if count else ""


def _on_tf32(layers: list[TunedLayer]) -> str:
    return " (onto TF32)" if any(layer.moved_to_tf32 for layer in layers) else ""


def _layers(layers: list[TunedLayer], training: bool) -> Table:
    texts = [f"{it.layer}\n{_spelled(it.rewrites)}{_on_tf32([it])}" for it in layers]
    return Table(
        [
            Column("layer, and its rewrites", texts, "text"),
            Column("count", [str(layer.count) for layer in layers]),
            Column("before", [units.duration(layer.original_us) for layer in layers]),
            Column("after", [units.duration(layer.tuned_us) for layer in layers]),
        ],
        "Each pass alone, with its conversions"
        if training
        else "Each distinct layer alone, without conversions",
    )


def _tries(tries: list[Try], tuning: Tuning, caption: str) -> Table:
    several = len({each.layer for each in tuning.tries} - {None}) > 1

    def what(each: Try) -> str:
        if each.layer is None:
            return f"whole call: {_spelled(each.rewrites)}"
        return f"{_spelled(each.rewrites)}\n{each.layer}" if several else _spelled(each.rewrites)

    def outcome(each: Try) -> str:
        return f"{each.outcome}: {each.reason}" if each.reason else each.outcome

    return Table(
        [
            Column("try", [*map(what, tries)], "text"),
            Column("time", [units.duration(each.time_us) for each in tries]),
            Column("converted", [units.duration(each.converted_us) for each in tries], spare=1),
            Column("outcome", [*map(outcome, tries)], "text"),
        ],
        caption,
    )


def _spelled(rewrites: list[str]) -> str:
    return ", ".join(rewrites) or "as written"
