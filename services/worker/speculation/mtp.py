"""Drafts from the served model's own MTP layer, which samples as a draft model does.

The layer is split over the last stage's ranks like any other, so its steps go to every rank, marked as drafts.
"""

from collections.abc import Callable
from dataclasses import replace

from ..engine.images import spans_of
from ..engine.sequence import Sequence
from ..engine.step import Admission, Masks, Runner, Step, StepResult
from .draft_model import DraftModel, DraftState


class MtpDrafter(DraftModel):
    """The model's own steps fill the layer's cache, so it never has to catch up."""

    def _state_of(self, sequence: Sequence) -> DraftState:
        state = super()._state_of(sequence)
        state.computed = len(sequence.tokens) - 1
        return state

    def _admission(self, sequence: Sequence) -> Admission:
        return super()._admission(sequence)._replace(images=spans_of(sequence, False))

    def _launch(self, step: Step) -> Callable[[], StepResult]:
        return super()._launch(replace(step, is_draft=True))


class RunnerWithMtp(Runner):
    """One rank's runners, for the model and for its MTP layer. A stage that lacks the layer has an `empty` result."""

    def __init__(self, model: Runner, mtp: Runner | None, empty: StepResult) -> None:
        self.model, self.mtp, self._empty, self.depth = model, mtp, empty, model.depth

    @property
    def progress(self) -> int:
        return self.model.progress

    def launch(self, step: Step, masks: Callable[[], Masks] | None = None) -> Callable[[], StepResult]:
        if not step.is_draft:
            return self.model.launch(step, masks)
        return self.mtp.launch(step) if self.mtp else lambda: self._empty
