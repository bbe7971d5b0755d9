"""How models set their reasoning apart."""

from dataclasses import dataclass, replace

from ...protocol.grammar_pb2 import ReasoningMarkers
from ..grammars.lark import Lark
from .formats import HARMONY, MUSE
from .formats.channels import MESSAGE, ROLE, START, Channels
from .reader import Reader, Reading, Sink, tags_in


@dataclass(frozen=True)
class Reasoning:
    start: str = "<think>"
    end: str = "</think>"
    gap: str = ""  # The newlines between `end` and the rest of the answer.
    before: str = ""  # The model may write this before `start`.
    after: str = ""  # This belongs to `start`, if it follows it.
    always: bool = False  # The model reasons even if neither it nor the prompt writes `start`.
    splits: bool = True  # If not, the reasoning stays in the content, with its markers.
    recurs: bool = False  # The model may start to reason anywhere, even if the prompt has closed the reasoning.
    may_only_end: bool = False  # An answer without reasoning may start with `end`.
    wrapper: tuple[str, ...] = ()  # The tags that the model may put around its content, each on a line of its own.
    switch: str = ""  # The template's variable that turns reasoning on, if that is not `enable_thinking`.

    @property
    def tokens(self) -> tuple[str, ...]:
        """The strings that may be special tokens."""
        return tags_in(self.start, self.end, *self.wrapper)

    @property
    def reads_every_answer(self) -> bool:
        """Whether an answer must be parsed even if the prompt has closed the reasoning."""
        return self.recurs or bool(self.wrapper)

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

    def forced_end(self, may_call: bool) -> str:
        """What the model is made to write when its thinking budget is spent."""
        return self.end

    def content_grammar(self, lark: Lark, content: str, state: bool | None) -> str:
        """An expression for content, with whatever marks it as that."""
        return content

    def grammar(self, lark: Lark, rest: str, state: bool | None) -> tuple[str, str]:
        """An expression for an answer that goes on with `rest`, and the marker after which it applies, if any."""
        if state is False:
            return rest, ""
        if state:
            return f"{lark.marker(self.gap)} ({rest})", self.end
        thought = f"{lark.marker(self.start)} {lark.text_through(self.end)}"
        if self.before:
            thought = f"{lark.marker(self.before)}? {thought}"
        if self.may_only_end:
            thought = f"({thought} | {lark.marker(self.end)})"
        return f"({thought} {lark.marker(self.gap)})? ({rest})", ""

    def read_start(self, reader: Reader, is_thinking: bool, say: Sink) -> Reading[bool]:
        """Whether reasoning follows."""
        if (yield from reader.take_word(self.start)):
            yield from reader.take(self.after)
            reader.commit()
        elif not is_thinking:
            if self.may_only_end and (yield from reader.take(self.end)):
                reader.commit()
            return False
        if not self.splits:
            say(self.start)
        return True

    def read_end(self, reader: Reader, say: Sink) -> Reading[None]:
        yield from reader.take(self.end)
        if self.splits:
            for newline in self.gap:
                yield from reader.take(newline)
            reader.commit()
        else:
            say(reader.commit())

    def read_wrapper(self, reader: Reader) -> Reading[str]:
        """Read the tag that opens the content, if it comes next, and return the text that closes it."""
        if not (self.wrapper and (yield from reader.take_word(self.wrapper[0]))):
            return ""
        yield from reader.take("\n")
        reader.commit()
        return "\n" + self.wrapper[1]


@dataclass(frozen=True)
class ChannelReasoning(Reasoning):
    """The reasoning is a message of its own, and the content has a header too."""

    channels: Channels = HARMONY

    @classmethod
    def of(cls, channels: Channels) -> "ChannelReasoning":
        return cls(channels.reasoning.lstrip() + MESSAGE, channels.end, recurs=True, channels=channels)

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.channels.markers

    def state(self, prompt_end: str, continued: str) -> bool | None:
        return None if prompt_end.endswith(START + ROLE) else False

    def is_opened_by(self, prompt_end: str) -> bool:
        return False

    def forced_end(self, may_call: bool) -> str:
        """The model could start to reason again, so it is taken on to its answer unless it may have to call."""
        return self.channels.next_message + (self.channels.answer + MESSAGE) * (not may_call)

    def content_grammar(self, lark: Lark, content: str, state: bool | None) -> str:
        return content if state is False else f"{lark.marker(self.channels.answer + MESSAGE)} ({content})"

    def grammar(self, lark: Lark, rest: str, state: bool | None) -> tuple[str, str]:
        if state is False:
            return rest, ""
        return f"({self.channels.message_grammar(lark, self.channels.reasoning)})? ({rest})", ""


_QWEN, _R1 = Reasoning(gap="\n\n"), Reasoning(gap="\n\n", always=True)
_ONE_LINE, _DEEPSEEK = Reasoning(gap="\n"), Reasoning(switch="thinking")

# `auto` takes the first that fits, unless the tool parser points to another.
REASONING_PARSERS = {
    "qwen3": _QWEN,
    "deepseek_r1": _R1,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v4": _DEEPSEEK,
    "deepseek_v41": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "holo2": _DEEPSEEK,
    "minimax_m2": _R1,
    "minimax_m2_append_think": replace(_R1, splits=False),
    "glm45": replace(_ONE_LINE, before="\n"),
    "glm47": Reasoning(),
    "hy_v3": Reasoning(),
    "hy_v3_opensource": Reasoning("<think:opensource>", "</think:opensource>"),
    "ling3": Reasoning(),
    "mimo": Reasoning(),
    "nemotron_v3": _ONE_LINE,
    "nano_v3": _ONE_LINE,
    "olmo3": _QWEN,
    "poolside_v1": _ONE_LINE,
    "step3": replace(_ONE_LINE, always=True),
    "step3p5": _ONE_LINE,
    "seed_oss": Reasoning("<seed:think>", "</seed:think>", gap="\n"),
    "ernie45": replace(_ONE_LINE, wrapper=("<response>", "</response>")),
    "hunyuan_a13b": replace(_ONE_LINE, wrapper=("<answer>", "</answer>")),
    "granite": Reasoning("Here is my thought process:", "Here is my response:", switch="thinking"),
    "minimax_m3": Reasoning("<mm:think>", "</mm:think>", may_only_end=True),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
    "gemma4": Reasoning("<|channel>thought", "<channel|>", after="\n", recurs=True, may_only_end=True),
    "openai_gptoss": ChannelReasoning.of(HARMONY),
    "muse_glimmer": ChannelReasoning.of(MUSE),
}
