"""How layers are sorted into groups, and where a group's layers lie within a block."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tokenyard.worker.backends.cache_layout import unpadded_block_bytes
from tokenyard.worker.backends.reference.cache import new_torch_cache
from tokenyard.worker.cache.groups import group_layers, with_states
from tokenyard.worker.cache.spec import CacheSpec

SPECS = st.builds(
    CacheSpec,
    st.integers(1, 3),
    st.sampled_from([2, 4, 6]),
    st.sampled_from([0, 0, 100, 1000]),
    state_floats=st.just(0),
    state_blocks=st.just(1),
)
STATES = st.integers(1, 5000).map(lambda floats: CacheSpec(0, 0, state_floats=floats))


def elements_for(specs, length, stage=None, stages=None):
    """What one stage takes for a context of that length."""
    stage = stage or range(len(specs))
    groups = group_layers(specs, stages or [stage], length)
    return groups.blocks_for(length) * unpadded_block_bytes(
        groups.assign(specs[stage.start : stage.stop], stage.start), 1
    )


def test_layers_of_two_sizes_fill_equal_blocks():
    """Gemma 4 31B's: 60 GiB if each layer kept 32,768 positions in the room of the largest."""
    specs = ([CacheSpec(16, 256, 1024)] * 5 + [CacheSpec(4, 512)]) * 10
    assert group_layers(specs, [range(60)], 32768).windows == (0, *[1024] * 10)
    assert 2 * elements_for(specs, 32768) / 2**30 == pytest.approx(3.49, abs=0.01)


@pytest.mark.parametrize(("length", "windows"), [(4096, (0,)), (4097, (4096,))])
def test_a_window_that_the_context_never_leaves_is_no_window(length, windows):
    assert group_layers([CacheSpec(8, 128, 4096)] * 32, [range(32)], length).windows == windows


def test_a_stage_that_has_only_full_layers_does_not_pay_for_anothers_windows():
    specs = [CacheSpec(4, 128)] * 14 + [CacheSpec(4, 128, 128)] * 14
    assert group_layers(specs, [range(28)], 32768).windows == (0, 128)
    assert group_layers(specs, [range(14), range(14, 28)], 32768).windows == (0,)


@given(st.lists(SPECS, min_size=1, max_size=40), st.integers(2, 20000), st.sets(st.integers(1, 39), max_size=2))
def test_no_layer_loses_a_position_that_it_sees_and_no_stage_takes_more_than_without_groups(specs, length, cuts):
    bounds = [0, *sorted(cut for cut in cuts if cut < len(specs)), len(specs)]
    stages = [range(*ends) for ends in itertools.pairwise(bounds)]
    groups = group_layers(specs, stages, length)
    assert list(groups.windows) == sorted(groups.windows) and set(groups.of_layers) == set(range(len(groups)))
    assert all(groups.windows[spec.group] in (0, spec.window) for spec in groups.assign(specs))
    unwindowed = [spec._replace(window=0) for spec in specs]
    for stage in stages:
        assert elements_for(specs, length, stage, stages) <= elements_for(unwindowed, length, stage, stages)
    blocks = groups.blocks_for(length)
    assert groups.longest_context(blocks, length) == length > groups.longest_context(blocks - 1, length)


@given(st.lists(st.tuples(SPECS, st.integers(0, 2)), min_size=1, max_size=8), st.permutations(range(3)))
def test_blocks_of_any_groups_never_overlap(layers, block_of_group):
    specs = [spec._replace(group=group) for spec, group in layers]
    caches = new_torch_cache(specs, 3, torch.float32, torch.device("cpu"))
    pages = [cache.pages[block_of_group[cache.group]] for cache in caches]
    for number, page in enumerate(pages):
        page.fill_(number)
    assert all(page.is_contiguous() and (page == number).all() for number, page in enumerate(pages))
    assert [page.numel() for page in pages] == [spec.block_bytes(1) for spec in specs]
    assert caches[0].pages.untyped_storage().nbytes() == 3 * unpadded_block_bytes(specs, 4)


@given(SPECS, st.lists(STATES, min_size=1, max_size=6))
def test_a_state_takes_the_fewest_blocks_that_hold_it(attention, states):
    specs = [attention._replace(head_size=64), *states]
    groups = with_states(specs, [range(len(specs))], 2)
    held, room = groups.assign(specs)[1:], specs[0].block_bytes()
    assert all(groups.state_blocks * spec.block_shape[0] >= spec.state_floats for spec in held)
    assert sum(spec.block_bytes() for spec in held) <= room == unpadded_block_bytes(groups.assign(specs), 2)
    fewer = groups.state_blocks - 1
    assert not fewer or sum(spec._replace(state_blocks=fewer).block_bytes() for spec in held) > room
