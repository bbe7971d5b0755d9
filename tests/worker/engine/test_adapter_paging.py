"""More adapters than slots, on a runner that fails if a sequence meets anything but its own whole adapter."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.worker.cache.adapter_slots import Adapter, Piece
from tokenyard.worker.cache.manager import CacheManager
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.engine.scheduler import Scheduler
from tokenyard.worker.engine.sequence import Sequence
from tokenyard.worker.engine.step import StepResult

PIECES = 5
ADAPTERS = [None] + [
    Adapter(str(number), [Piece(0, str(number), row, 1, bytes(3 << 20)) for row in range(PIECES)])
    for number in (1, 2, 3, 4)
]


class Runner:
    """A prompt starts with its adapter's number."""

    progress = 0

    def __init__(self, depth):
        self.depth, self.held, self.slots, self.numbers = depth, {}, {}, {}

    def launch(self, step):
        self.held |= {(slot, piece.first_row): int(piece.module) for slot, piece in step.adapter_writes}
        self.slots |= {each.slot: each.adapter_slot for each in step.admissions}
        self.numbers |= {slot: values[0] for slot, start, values in step.new_tokens if start == 0}
        for slot in step.slots:
            assert {self.held.get((self.slots[slot], row), 0) for row in range(PIECES)} == {self.numbers[slot]}
        assert step.has_adapters == any(self.numbers[slot] for slot in step.slots)
        return lambda: StepResult([9] * sum(step.samples), None)


def new_engine(slots, depth=1, blocks=64, stages=1):
    return Engine(Scheduler(CacheManager(blocks), 4, 24, stages, adapter_slots=slots), Runner(max(depth, stages)))


def start(engine, adapter, tokens, priority=0, prompt=3):
    own = Sequence(None, [adapter] * prompt, prompt, prompt + tokens, Sampling(), 10, priority=priority)
    own.adapter = ADAPTERS[adapter]
    engine.scheduler.add(own)
    return own


REQUEST = st.tuples(st.integers(0, 4), st.integers(1, 20), st.integers(-1, 1), st.integers(1, 40))


@settings(max_examples=150)
@given(
    st.lists(st.one_of(REQUEST, REQUEST, st.sampled_from(["step", "step", "cancel"])), max_size=50),
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(4, 12),
    st.integers(1, 2),
)
def test_every_sequence_ends_under_its_own_adapter_and_frees_its_slot(events, slots, depth, blocks, stages):
    engine, sequences, cancelled = new_engine(slots, depth, blocks, stages), [], set()
    for event in events:
        live = [each for each in sequences if not each.finished]
        if event == "step":
            engine.step()
        elif event != "cancel":
            sequences.append(start(engine, *event))
        elif live:
            cancelled.add(victim := live[len(sequences) % len(live)])
            engine.scheduler.finish(victim)
    for _ in range(3000):
        if engine.busy:
            engine.step()
    assert not engine.busy and all(len(each.tokens) == each.max_length for each in {*sequences} - cancelled)
    assert not any(map(engine.scheduler.adapters.slots.users, range(slots)))


def test_paging_is_spread_over_steps_in_which_the_others_go_on():
    engine = new_engine(2)
    running = start(engine, 1, 100)
    engine.step()
    later, base = start(engine, 2, 1), start(engine, 0, 1)
    lengths = [(engine.step(), len(running.tokens), base.finished, later.finished)[1:] for _ in range(3)]
    assert lengths == [(5, True, False), (6, True, False), (7, True, True)]


def test_a_popular_adapter_starves_no_other_and_an_urgent_request_takes_a_slot_at_once():
    engine = new_engine(1)
    start(engine, 1, 5)
    engine.step()
    rare = start(engine, 2, 1)
    for step in range(200):
        if step % 2:
            start(engine, 1, 5)
        engine.step()
    assert rare.finished
    long, urgent = start(engine, 1, 500), start(engine, 3, 1, priority=-1)
    for _ in range(4):
        engine.step()
    assert urgent.finished and not long.finished
