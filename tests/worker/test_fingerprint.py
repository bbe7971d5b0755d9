"""The fingerprint changes when bits can, and else survives an upgrade."""

import dataclasses

import pytest

from tokenyard.worker.models.architecture import Architecture, Experts
from tokenyard.worker.models.rotary import Rotary
from tokenyard.worker.startup.fingerprint import digest
from tokenyard.worker.vision.idefics3 import Idefics3Tower
from tokenyard.worker.vision.minicpmv import MiniCpmvTower
from tokenyard.worker.vision.ops import Activation
from tokenyard.worker.vision.pixtral import PixtralTower

SIZES = (8, 16, 2, 3, Activation.GELU, 4, 5, 64)
TOWERS = [
    Idefics3Tower(*SIZES, 1e-6, 2),
    MiniCpmvTower(*SIZES, 1e-6, 4, False),
    PixtralTower(*SIZES, 1e4, Activation.GELU, True, 0),
]
MODEL = Architecture(
    "Llama", 300, 64, 96, 4, 2, 16, 1e-5, Rotary((1.0, 0.5), 1024), False, (0, 8), experts=Experts(4, 2, 32, (1,))
)
# Names of tensors, and limits. LongRoPE's `short` counts only where it is the one in use.
CHANGES_NO_BIT = {"name", "spare_layers", "prefixes", "max_length", "short", "module", "linears"}
CHANGES_NO_BIT |= {"drops_a_layer", "unused_layers"}


def of(model, length=1024, is_split=True):
    return digest(model.terms(length, is_split))


def variants(value):
    """Each field, at any depth, with the whole in which only that one is changed."""
    for field in dataclasses.fields(value):
        own = getattr(value, field.name)
        if dataclasses.is_dataclass(own):
            others = list(variants(own))
        elif field.name in CHANGES_NO_BIT:
            others = [(field.name, own if own is None else own * 2 or 1)]
        else:
            changed = {bool: lambda was: not was, tuple: lambda was: was * 2, Activation: lambda _: Activation.SILU}
            others = [(field.name, changed.get(type(own), lambda was: was + 1)(own))]
        yield from ((name, dataclasses.replace(value, **{field.name: other})) for name, other in others)


@pytest.mark.parametrize("tower", TOWERS, ids=lambda tower: type(tower).__name__)
def test_every_field_counts_unless_it_is_known_to_change_no_bit(tower):
    model = dataclasses.replace(MODEL, tower=tower)
    assert {name for name, other in variants(model) if of(other) == of(model)} <= CHANGES_NO_BIT
    assert not {name for name, other in variants(model) if of(other) != of(model)} & CHANGES_NO_BIT


def test_the_terms_are_those_of_earlier_releases():
    """If this fails, a worker could not go on with the answers of the release before. Is that meant?"""
    assert of(MODEL) == "98652b7758d81998"


def test_a_new_term_that_is_off_changes_nothing():
    terms = MODEL.terms(1024, False)
    assert digest(terms | {"sinks": False, "experts": terms["experts"] | {"shared": 0}}) == digest(terms)


def test_a_length_counts_only_where_it_chooses_the_frequencies():
    short = dataclasses.replace(MODEL.rotary, short=Rotary((1.0, 0.25), 512))
    longrope = dataclasses.replace(MODEL, rotary=short)
    assert of(MODEL, 100) == of(MODEL) == of(longrope) != of(longrope, 100) == of(longrope, 512)
