"""How models set their reasoning apart."""

from dataclasses import dataclass

from ...protocol.grammar_pb2 import ReasoningMarkers
from .reader import Reader, Reading, Sink

GAP = "\n\n"  # Between the reasoning and the rest.


@dataclass(frozen=True)
class Reasoning:
    start: str = "<think>"
    end: str = "</think>"
    always: bool = False  # The model reasons even if neither it nor the prompt writes `start`.
    splits: bool = True  # If not, the reasoning stays in the content, with its markers.

    def state(self, prompt_end: str, continued: str) -> bool | None:
        """Whether the answer starts within the reasoning (True), after it (False), or as the model likes (None).

        `continued` is the text of a message that the answer continues.
        """
        if continued.strip():
            return continued.rfind(self.start) > continued.rfind(self.end)
        if prompt_end.rstrip().endswith(self.end):
            return False
        return True if self.always or self.is_opened_by(prompt_end) else None

    def is_opened_by(self, prompt_end: str) -> bool:
        return prompt_end.rstrip().endswith(self.start)

    def markers(self, is_open: bool) -> ReasoningMarkers:
        return ReasoningMarkers(is_open=is_open, start=self.start.encode(), end=self.end.encode())

    def read_start(self, reader: Reader, is_thinking: bool, say: Sink) -> Reading[bool]:
        """Whether reasoning follows."""
        if (yield from reader.take_word(self.start)):
            reader.commit()
        elif not is_thinking:
            return False
        if not self.splits:
            say(self.start)
        return True

    def read_end(self, reader: Reader, say: Sink) -> Reading[None]:
        yield from reader.take(self.end)
        if self.splits:
            for newline in GAP:
                yield from reader.take(newline)
            reader.commit()
        else:
            say(reader.commit())


REASONING_PARSERS = {
    "deepseek_r1": Reasoning(always=True),
    "minimax_m2": Reasoning(always=True),
    "minimax_m2_append_think": Reasoning(always=True, splits=False),
    "qwen3": Reasoning(),
}
