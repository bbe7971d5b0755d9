"""Detokenizes the frames of one router's stream. A frame carries the new tokens of many answers."""

from ...common.net.tracing import Span, Tracer
from ...protocol.tokenizer_pb2 import Parsed, TextFrame, TokenFrame
from ..loading.mistral import MistralTokenizer
from ..loading.vocabulary import Vocabulary
from ..parsing.answer_parser import AnswerParser, Ending
from .answer_text import AnswerText, Stops


class FrameDecoder:
    """Holds the state of each answer that is open on the stream, by its id."""

    def __init__(self, vocabulary: Vocabulary | MistralTokenizer, tracer: Tracer) -> None:
        self._vocabulary, self._tracer = vocabulary, tracer
        self._answers: dict[int, AnswerText] = {}
        self._parsers: dict[int, AnswerParser] = {}
        self._spans: dict[int, Span] = {}

    def decode(self, frame: TokenFrame) -> TextFrame:
        self._open_answers(frame)
        texts, stopped = self._detokenize(frame)
        parsed = self._parse(frame, texts, stopped) if self._parsers else None
        finished = {each: self._answers[each] for each in (*frame.ended, *stopped)}
        for answer_id in (*frame.ended, *frame.dropped):
            self._forget(answer_id)
        return TextFrame(
            texts=texts,
            stopped=stopped,
            token_bytes=[self._vocabulary.token_bytes(token) for token in frame.wanted_bytes],
            parsed=parsed,
            stop_strings={each: finished[each].stop_string for each in stopped},
            reasoning_tokens={each: count for each, text in finished.items() if (count := text.reasoning_tokens)},
        )

    def close(self) -> None:
        for span in self._spans.values():
            span.end()

    def _open_answers(self, frame: TokenFrame) -> None:
        stops = None
        for opened in frame.opened:
            stops = stops if opened.repeats_stops else Stops.of(opened)
            if opened.traceparent:
                self._spans[opened.id] = self._tracer.child("detokenize", opened.traceparent)
            if opened.HasField("parsing"):
                self._parsers[opened.id] = AnswerParser(opened.parsing, opened.call_id_seed)
            self._answers[opened.id] = AnswerText(self._vocabulary, opened, self._parsers.get(opened.id), stops)

    def _detokenize(self, frame: TokenFrame) -> tuple[list[str], dict[int, int]]:
        """Return each answer's new text and, for those that met a stop string, how many of their tokens that took."""
        tokens, ended, end = list(frame.token_ids), set(frame.ended), 0
        texts, stopped = [], {}
        for answer_id, count in zip(frame.ids, frame.counts, strict=True):
            start, end = end, end + count
            text, taken = self._answers[answer_id].push(tokens[start:end], answer_id in ended)
            texts.append(text)
            if taken:
                stopped[answer_id] = taken
        return texts, stopped

    def _parse(self, frame: TokenFrame, texts: list[str], stopped: dict[int, int]) -> dict[int, Parsed]:
        """Leave only the content in `texts`, and return the reasoning and the tool calls."""
        endings = dict.fromkeys(frame.ended, Ending.STOP_TOKEN) | dict.fromkeys(frame.cut_short, Ending.LENGTH)
        endings |= dict.fromkeys(stopped, Ending.STOP_STRING)
        parsed = {}
        for index, answer_id in enumerate(frame.ids):
            if parser := self._parsers.get(answer_id):
                texts[index], rest = parser.push(texts[index], endings.get(answer_id))
                if rest:
                    parsed[answer_id] = rest
        return parsed

    def _forget(self, answer_id: int) -> None:
        self._parsers.pop(answer_id, None)
        self._answers.pop(answer_id, None)
        if span := self._spans.pop(answer_id, None):
            span.end()
