"""A draft model on its way to the device, in step with the served one. It runs whole on rank 0."""

from collections.abc import Callable

from ...common.lifecycle.reporter import Reporter
from ...common.units import format_bytes
from ..backends import choose_backend
from ..backends.interface import Backend, StepLimits
from ..backends.slot_table import SlotLayout
from ..models.interface import RankAssignment
from ..parallel.group import LocalRank
from ..speculation.draft_model import DraftModel
from .description import Description
from .draft_checks import about_the_draft_model


class DraftLoader:
    """Call its methods in the order in which they stand."""

    def __init__(self, described: Description, beside: Backend, local_rank: LocalRank) -> None:
        self._described, settings = described, described.settings
        # A back end's notices are about the device, and have been given, or about answers, which no draft changes.
        make_backend = choose_backend(
            settings, Reporter(lambda _: None), local_rank.gpu, local_rank.replicas * local_rank.ranks
        )
        self._backend = make_backend(described.load_plan.dtype)
        self._backend.share_threads(beside)
        self._footprint = described.load_plan.footprint(RankAssignment())
        self.weight_bytes = self._footprint.weight_bytes
        self.block_bytes = self._backend.block_bytes(self._footprint.caches)

    def warm_up(self, step_tokens: int) -> int:
        """Make room for the weights. Return the most memory that it takes on a GPU without its cache, or 0."""
        described, backend = self._described, self._backend
        with about_the_draft_model():
            self._weights = described.load_plan.allocate(RankAssignment(), backend, None)
            if backend.on_gpu or described.settings.load_format == "dummy":
                self._weights.randomize()
            if not backend.on_gpu:
                return 0
            limits = self._limits(step_tokens, described.settings.max_model_len or described.model.max_length)
            return backend.warm_up(self._weights.forward(limits.layout.max_model_len), limits, self._footprint.caches)

    def new_drafter(self, most_tokens: int, blocks: int, step_tokens: int, length: int) -> DraftModel:
        backend, limits = self._backend, self._limits(step_tokens, length)
        length, vocab_size = limits.layout.max_model_len, limits.layout.vocab_size
        with about_the_draft_model():
            cache = backend.new_cache(self._footprint.caches, blocks)
            runner = backend.new_runner(self._weights.forward(length), cache, limits)
        return DraftModel(runner, most_tokens, step_tokens, length, vocab_size)

    def read(self, progress: Callable[[int, int], None]) -> None:
        with about_the_draft_model():
            self._described.source.fetch()
            self._weights.read(self._described.read, progress)

    def __str__(self) -> str:
        return f"{self._described.source.name}, {format_bytes(self.weight_bytes)} on {self._backend.label}"

    def _limits(self, step_tokens: int, length: int) -> StepLimits:
        model = self._described.model
        layout = SlotLayout(model.vocab_size, min(length, model.max_length))
        return StepLimits(self._described.settings.max_num_seqs, step_tokens, layout)
