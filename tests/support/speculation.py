"""Speculation that does not depend on how fast this machine is. Ranks import this, so it stays light."""

from tests.support.engines import make_sequence, run
from tests.support.scenarios import one_by_one, sequences
from tokenyard.common.settings.speculation import SpeculationOptions

NGRAM = {"speculative_config": SpeculationOptions(method="ngram", prompt_lookup_min=1)}
MTP = {"spec_method": "mtp", "spec_tokens": 3}


def with_free_drafts(model):
    """By its clock every step takes as long, so it drafts whenever it can."""
    engine = model.engine
    engine.speculator.clock = lambda: engine._steps
    return model


def looping(model, tokens=24):
    """A model with random weights repeats itself only if it has few tokens to choose from."""
    return make_sequence(model, [5, 6, 7] * 3, tokens, allowed_token_ids=[5, 6], temperature=0.3, seed=1)


def every_way(model):
    return [*one_by_one(model), *run(model, [*sequences(model), looping(model)]), *run(model, [looping(model)])]


def every_way_drafting(model):
    return every_way(with_free_drafts(model)), model.engine.speculator.counts


def both_ways(model):
    """The plain answers first, from the same ranks."""
    speculator, model.engine.speculator = model.engine.speculator, None
    plain, model.engine.speculator = every_way(model), speculator
    return plain, every_way_drafting(model)
