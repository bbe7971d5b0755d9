"""Flow control: how much more each router may send. The long queue is in the routers, and a short one is here."""

from collections.abc import Collection
from typing import NamedTuple

from ...common.units import ceil_div
from ..engine.engine import Engine
from ..engine.scheduler import Scheduler
from ..engine.sequence import Sequence
from ..transfer.fetcher import Fetcher
from .streams import RouterStream


class _Credit(NamedTuple):
    """As in worker.proto."""

    sequences: int
    blocks: int
    yields_below: int | None


class _Load(NamedTuple):
    """As WorkerLoad in inference.proto."""

    running: int
    waiting: int
    preemptions: int
    used_blocks: int
    total_blocks: int
    drafts: int
    draft_tokens: int
    accepted_tokens: int
    prefill_rate: int
    host_used_blocks: int
    host_total_blocks: int
    restored_bytes: int
    fetched_bytes: int
    failed_fetches: int
    fetch_rate: int


def grant_credit(
    engine: Engine,
    unscheduled: Collection[Sequence],
    streams: Collection[RouterStream],
    fetcher: Fetcher | None = None,
    block_bytes: int = 0,
) -> None:
    """Tell each router its credit and the load, if either has changed. `unscheduled` wait outside the scheduler."""
    scheduler, paging = engine.scheduler, engine.scheduler.adapters.waiting
    # A batch's worth may wait for their adapters without using up the credit that other requests need.
    waiting = [*scheduler.waiting, *unscheduled, *paging[scheduler.max_sequences :]]
    credit = _credit(scheduler, waiting, max(1, len(streams)))
    load = _load(engine, len(scheduler.waiting) + len(unscheduled) + len(paging), fetcher, block_bytes)
    for stream in streams:
        if (news := (credit, load, stream.received)) != stream.told:
            stream.told, frame = news, stream.open_frame()
            frame.credit.sequences, frame.credit.blocks, frame.credit.received = *credit[:2], stream.received
            if credit.yields_below is not None:
                frame.credit.yields_below = credit.yields_below
            for name, value in zip(load._fields, load, strict=True):
                setattr(frame.load, name, value)


def _credit(scheduler: Scheduler, waiting: list[Sequence], routers: int) -> _Credit:
    """An equal share of what is spare now. What one router leaves unused goes to the others with the next credit."""
    pool, groups = scheduler.cache.pool, scheduler.cache.groups
    most_sequences = scheduler.max_sequences + ceil_div(scheduler.max_sequences, 4)
    spare_sequences = most_sequences - len(scheduler.running) - len(waiting)
    spare_blocks = (
        pool.available + ceil_div(pool.size, 8) - sum(groups.blocks_for(len(each.tokens)) for each in waiting)
    )
    # Urgent requests may preempt all that run, but may not make the queue grow without end.
    lasts = [held[-1] for held in (scheduler.running, scheduler.waiting) if held]
    priorities = [last.priority for last in lasts if last not in scheduler.isolated]
    return _Credit(
        sequences=ceil_div(max(spare_sequences, 0), routers),
        blocks=ceil_div(max(spare_blocks, 0), routers * len(groups)),  # A router's block spans all layers.
        yields_below=max(priorities, default=None) if len(waiting) < most_sequences else None,
    )


def _load(engine: Engine, waiting: int, fetcher: Fetcher | None, block_bytes: int) -> _Load:
    scheduler, cache = engine.scheduler, engine.scheduler.cache
    pool, host, groups = cache.pool, cache.host_pool, len(cache.groups)
    on_device = ceil_div(pool.size - pool.available, groups), ceil_div(pool.size, groups)
    on_host = ceil_div(host.size - host.empty, groups), ceil_div(host.size, groups)
    moved = (
        block_bytes * (cache.tier.restored_blocks if cache.tier else 0),
        block_bytes * cache.exchange.received_blocks,
    )
    fetches = (fetcher.failures, fetcher.rate) if fetcher else (0, 0)
    drafted = engine.speculator.counts if engine.speculator else (0, 0, 0)
    held = len(scheduler.running), waiting, scheduler.preemptions
    return _Load(*held, *on_device, *drafted, engine.prefill_rate, *on_host, *moved, *fetches)
