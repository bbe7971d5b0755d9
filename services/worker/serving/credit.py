"""Flow control: how much more each router may send. The long queue is in the routers, and a short one is here."""

from collections.abc import Collection
from typing import NamedTuple

from ...common.units import ceil_div
from ..engine.engine import Engine
from ..engine.scheduler import Scheduler
from ..engine.sequence import Sequence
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


def grant_credit(engine: Engine, unscheduled: Collection[Sequence], streams: Collection[RouterStream]) -> None:
    """Tell each router its credit and the load, if either has changed. `unscheduled` wait outside the scheduler."""
    scheduler, paging = engine.scheduler, engine.scheduler.adapters.waiting
    # A batch's worth may wait for their adapters without using up the credit that other requests need.
    waiting = [*scheduler.waiting, *unscheduled, *paging[scheduler.max_sequences :]]
    credit = _credit(scheduler, waiting, max(1, len(streams)))
    load = _load(engine, len(scheduler.waiting) + len(unscheduled) + len(paging))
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


def _load(engine: Engine, waiting: int) -> _Load:
    scheduler, pool, groups = engine.scheduler, engine.scheduler.cache.pool, len(engine.scheduler.cache.groups)
    used, total = ceil_div(pool.size - pool.available, groups), ceil_div(pool.size, groups)
    drafted = engine.speculator.counts if engine.speculator else (0, 0, 0)
    return _Load(len(scheduler.running), waiting, scheduler.preemptions, used, total, *drafted)
