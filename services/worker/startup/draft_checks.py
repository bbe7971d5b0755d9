"""What is known before any weight is read: whether a draft model suits, and what limits speculation."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from ...common.errors import Diagnosis, quoted
from ...common.lifecycle.reporter import Reporter
from ...common.settings.parallel import ParallelSettings
from ...common.settings.speculation import MTP, refusal, unused_options
from ...common.settings.worker import WorkerSettings
from ...common.sources import ModelSource, open_source
from ..models.interface import RankAssignment
from .description import Description, describe

_TOKENIZER = "tokenizer.json"
_ANOTHER = "name a draft model that has the same tokenizer, or use the method ngram"
# These describe the served model's checkpoint, and not the draft model's.
_OWN = "hf_overrides quantization model_impl config_format generation_config override_generation_config"


@contextlib.contextmanager
def about_the_draft_model() -> Iterator[None]:
    """It is read by the same code as the served model, so a diagnosis must say which of the two it means."""
    try:
        yield
    except Diagnosis as diagnosis:
        for each in (diagnosis.message, *diagnosis.message.more):
            each.where += ", for the draft model"
            each.fix += "; or name another draft model"
        raise


def describe_draft(settings: WorkerSettings, reporter: Reporter) -> Description | None:
    """Its config and its headers are checked as the served model's are."""
    if not ((options := settings.speculation) and options.model):
        return None
    own = dataclasses.replace(
        settings,
        revision=options.revision,
        load_format="dummy" if settings.load_format == "dummy" else "auto",
        **{name: getattr(WorkerSettings, name) for name in _OWN.split()},
    )
    with about_the_draft_model():
        draft = describe(open_source(options.model, reporter, own), own)
        draft.load_plan  # noqa: B018
        draft.source.check_room()
    return draft


def with_draft(served: Description, draft: Description | None) -> Description:
    """Models of one family may pad their embeddings differently, so the tokenizers decide where both have one."""
    if not draft:
        return served
    ours = _read_vocabulary(served.source)
    with about_the_draft_model():
        theirs = ours and _read_vocabulary(draft.source)
    if theirs and ours != theirs:
        because = f"{quoted(draft.source.name)} has another vocabulary: its {_TOKENIZER} numbers the tokens differently"
        raise refusal(because, _ANOTHER)
    if not theirs and (size := draft.model.vocab_size) != served.model.vocab_size:
        because = f"{quoted(draft.source.name)} has a vocabulary of {size:,} tokens, not {served.model.vocab_size:,}"
        raise refusal(because, _ANOTHER)
    if any(spec.state_floats for spec in draft.load_plan.footprint(RankAssignment()).caches):
        lacking = "A draft model with recurrent layers is not supported, so the server runs without speculation."
        served.notice = f"{served.notice} {lacking} That changes no answer.".strip()
    else:
        served.draft = draft
    return served


def limits_of(served: Description, parallel: ParallelSettings) -> Iterator[str]:
    """A sentence for each thing about this worker that holds speculation back."""
    settings, model, draft = served.settings, served.model, served.draft
    yield from unused_options(
        settings.speculative_config, settings.spec_method, settings.spec_model, settings.spec_tokens
    )
    if not (options := settings.speculation) or (options.method == MTP and not served.load_plan.has_mtp):
        return
    if parallel.pipeline_parallel_size > 1:
        yield "With -pp, tokens are drafted only while one sequence runs, since several keep the stages busy anyway."
    if settings.backend == "reference" or not (settings.reproducible and model.is_builtin):
        yield "Answers here may depend on the batch, so speculation may change them in the same way."
    if draft and model.takes_images:
        yield "The draft model sees no images, so fewer of its tokens are accepted in answers about them."
    if draft and any(spec.window for spec in served.load_plan.footprint(RankAssignment()).caches):
        yield "With a draft model, layers with a sliding window keep their whole context in the KV cache."
    if draft and draft.model.max_length < (settings.max_model_len or model.max_length):
        yield f"The draft model proposes tokens only within its own context, of {draft.model.max_length:,} tokens."


def _read_vocabulary(source: ModelSource) -> Any:
    """Without the added tokens, in which a model and its tuned versions often differ."""
    section = (source.read_json(_TOKENIZER) or {}).get("model")
    return section.get("vocab") if isinstance(section, dict) else None
