"""Shares a search's time between its layers, its compiles and its whole plans."""

from profiler.tuning.search_log import SearchLog

_BASE_S, _PER_LAYER_S, _MAX_WITHOUT_COMPILING_S = 18, 2, 120
_CALLS = 15  # The default has room for this many calls of the original, however slow they are.
_MIN_WITH_COMPILING_S, _RECIPE_COMPILES = 26, 2.55
_KERNELS_PER_LAYER_S, _MAX_KERNEL_COMPILES = 1.0, 0.9  # Generated kernels add this much.
# A plan of ours skips Dynamo and freezing, so it compiles in this share of the recipe's time.
_OWN_COMPILE_SHARE = 0.5
_LAYER_SHARE = 0.7  # Without compiling, the rest of the budget is for whole plans.
_PLANS_S, _PLANS_PER_LAYER_S = 2.5, 0.1
# From a warm cache the recipe is quick, but the rest of the search needs as long as ever.
_MIN_SHARE_OF_ESTIMATE = 0.6


class Budget:
    """Sets `log.budget_s`, and says which steps still fit."""

    def __init__(
        self,
        log: SearchLog,
        given_s: float | None,
        on_gpu: bool,
        layer_count: int,
        call_s: float,
        compile_estimate_s: float,
    ) -> None:
        self._log, self._call_s, self._layer_count = log, call_s, layer_count
        self.recipe_s = self._estimate_s = compile_estimate_s
        self._setup_s = log.elapsed_s
        # On a GPU the default follows the time of compiling, so that it always has room for it.
        self.guarantees_compiling = on_gpu and given_s is None
        default_s = min(_BASE_S + _PER_LAYER_S * layer_count, _MAX_WITHOUT_COMPILING_S)
        log.budget_s = given_s or default_s + _CALLS * call_s
        self.note_recipe(compile_estimate_s)

    @property
    def own_compile_s(self) -> float:
        """The expected time for compiling one of our plans."""
        return _OWN_COMPILE_SHARE * self.recipe_s

    @property
    def with_compiling_s(self) -> float:
        """A budget that has room for the recipe, the layers and one compiled plan of ours."""
        compiling_s = max(self._setup_s + _RECIPE_COMPILES * self.recipe_s, _MIN_WITH_COMPILING_S)
        if self.guarantees_compiling:
            kernels_s = _KERNELS_PER_LAYER_S * self._layer_count
            compiling_s += min(kernels_s, _MAX_KERNEL_COMPILES * self.recipe_s)
        return compiling_s + _CALLS * self._call_s

    def note_recipe(self, seconds: float) -> None:
        """Replaces the estimate of the recipe's compile time with the time that it took."""
        self.recipe_s = max(seconds, _MIN_SHARE_OF_ESTIMATE * self._estimate_s)
        if self.guarantees_compiling:
            self._log.budget_s = self.with_compiling_s

    def has_room_to_compile(self, seconds: float) -> bool:
        """Returns whether a compile this long leaves time to finish the search."""
        return self._log.has_time(seconds + self._plans_s, share=1)

    def layer_share(self, further_compiles: float) -> float:
        """Returns the share of the budget by which the tries on layers must end."""
        if not further_compiles:
            return _LAYER_SHARE
        return 1 - (further_compiles * self.own_compile_s + self._plans_s) / self._log.budget_s

    @property
    def _plans_s(self) -> float:
        return _PLANS_S + _PLANS_PER_LAYER_S * self._layer_count
