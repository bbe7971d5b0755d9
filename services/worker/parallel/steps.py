"""Rank 0 schedules, and sends each step to the others. In a pipeline, the rank that samples sends its results back."""

import contextlib
import functools
import queue
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import NoReturn

import numpy as np

from ...common.errors import brief
from ...common.lifecycle.heartbeat import IDLE, WORKING, Heart
from ...protocol.group_pb2 import RankStep
from ..backends.step_arrays import read_results, stack_masks
from ..cache.adapter_slots import AdapterWrite, Piece
from ..cache.copies import Copies, Parcel
from ..cache.manager import NewBlocks
from ..engine.step import Admission, Features, Masks, NewTokens, Runner, Step, StepResult
from .layout import Layout
from .membership.member import PeerLost

_LENGTH = struct.Struct("<I")
_SECONDS_BEFORE_IDLE = 0.05
_ADMISSION_FIELDS, _PIECE_FIELDS = attrgetter(*Admission._fields), attrgetter(*Piece._fields)


class Wire:
    """Messages to and from one other rank. gRPC would add two hops between threads to every step."""

    def __init__(self, connection: socket.socket, other: str) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._other = connection, other

    def send(self, body: bytes) -> None:
        with self._errors():
            self._connection.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self) -> bytearray:
        return self._read(_LENGTH.unpack(self._read(_LENGTH.size))[0])

    def has_more(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self._connection, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def _read(self, size: int) -> bytearray:
        body = bytearray(size)
        rest = memoryview(body)
        with self._errors():
            while rest:
                if not (count := self._connection.recv_into(rest)):
                    raise OSError("it was closed")
                rest = rest[count:]
        return body

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PeerLost(f"its connection to {self._other} broke: {brief(error)}") from None


def encode(step: Step) -> bytes:
    message = RankStep(slots=step.slots, starts=step.starts, counts=step.counts, samples=step.samples)
    message.masked, message.is_draft, message.has_adapters = step.masked, step.is_draft, step.has_adapters
    for slot, piece in step.adapter_writes:
        message.adapter_writes.add(slot=slot, **piece._asdict())
    if copies := step.copies:
        lent, received = ([each._asdict() for each in parcels] for parcels in (copies.lent, copies.received))
        message.copies.CopyFrom(RankStep.Copies(lent=lent, saves=copies.saves, loads=copies.loads, received=received))
    for row, features in step.features:
        message.features.add(row=row, count=len(features), width=features.shape[1])
    for admission in step.admissions:
        message.admissions.add(**admission._asdict())
    for tokens in step.new_tokens:
        message.new_tokens.add(**tokens._asdict())
    for blocks in step.new_blocks:
        message.new_blocks.add(**blocks._asdict())
    return message.SerializeToString()


def decode(body: bytes) -> Step:
    sent = RankStep.FromString(body)
    admissions = [Admission(*_ADMISSION_FIELDS(each))._replace(images=tuple(each.images)) for each in sent.admissions]
    writes = [AdapterWrite(each.slot, Piece(*_PIECE_FIELDS(each))) for each in sent.adapter_writes]
    tokens = [NewTokens(each.slot, each.start, list(each.values)) for each in sent.new_tokens]
    blocks = [NewBlocks(each.slot, each.start, list(each.values), each.group) for each in sent.new_blocks]
    # Tensor ranks sum their embeddings, and rank 0 has the features.
    features = [Features(each.row, np.zeros((each.count, each.width), np.float32)) for each in sent.features]
    slots, starts, counts, samples = map(list, (sent.slots, sent.starts, sent.counts, sent.samples))
    switches = sent.masked, sent.is_draft, sent.has_adapters
    copies = _decode_copies(sent.copies) if sent.HasField("copies") else None
    return Step(admissions, tokens, blocks, slots, starts, counts, samples, features, *switches, writes, copies)


def _decode_copies(sent: RankStep.Copies) -> Copies:
    lent, received = ([Parcel(each.ticket, list(each.blocks)) for each in own] for own in (sent.lent, sent.received))
    return Copies(lent, dict(sent.saves), dict(sent.loads), received)


def _send_masks(wire: Wire, masks: Masks) -> None:
    rows = stack_masks(masks)
    wire.send(_LENGTH.pack(rows.shape[1]) + rows.tobytes())


def _receive_masks(wire: Wire, heart: Heart) -> Masks:
    with heart.waiting():
        body = wire.receive()
    rows = np.frombuffer(body, np.int32)[1:].reshape(-1, _LENGTH.unpack_from(body)[0])
    return {int(row[0]): row[1:] for row in rows}


class Leader(Runner):
    """The whole group, as rank 0's engine sees it. `check` raises if a result cannot be trusted."""

    def __init__(
        self, own: Runner, layout: Layout, wires: Mapping[int, Wire], heart: Heart, check: Callable[[], None]
    ) -> None:
        self._own, self._wires, self._heart, self._check = own, wires, heart, check
        self._piped, self._in_flight = layout.stages > 1, 0
        self._sampler = layout.sampler
        self.depth = layout.stages if self._piped else own.depth
        self._results: queue.SimpleQueue[bytearray | PeerLost] = queue.SimpleQueue()
        self.group_progress = 0  # The coordinator's count for all ranks.
        if self._piped:  # On a thread, or this rank and the sampler could each wait for the other to read.
            threading.Thread(target=self._collect, args=(wires[layout.sampler],), daemon=True).start()

    @property
    def progress(self) -> int:
        return self.group_progress

    def launch(self, step: Step, masks: Callable[[], Masks] | None = None) -> Callable[[], StepResult]:
        heart, body = self._heart, encode(step)
        heart.activity, heart.steps = WORKING, heart.steps + 1
        self._in_flight += 1
        with heart.waiting():
            for wire in self._wires.values():
                wire.send(body)
        wait_for_own = self._own.launch(step, None if self._piped else masks)
        if masks and self._piped:  # They are made while the later stages run.
            made = masks()
            with heart.waiting():
                _send_masks(self._wires[self._sampler], made)

        def wait() -> StepResult:
            with heart.waiting():
                result = wait_for_own()
                if self._piped:
                    if isinstance(sent := self._results.get(), PeerLost):
                        raise sent
                    result = read_results(np.frombuffer(sent, np.int32).reshape(-1, result.words.shape[1]))
                self._check()  # Last, so that a result which an abort let through is never taken.
            self._in_flight -= 1
            heart.activity = WORKING if self._in_flight else IDLE
            return result

        return wait

    def _collect(self, sampler: Wire) -> None:
        try:
            while True:
                self._results.put(sampler.receive())
        except PeerLost as error:
            self._results.put(error)


def follow(runner: Runner, wire: Wire, answers: bool, heart: Heart, check: Callable[[], None]) -> NoReturn:
    """Run rank 0's steps. On a GPU, one that is under way must not delay the launch of the next."""
    launched: deque[Callable[[], StepResult]] = deque()
    while True:
        if launched and (len(launched) >= runner.depth or not wire.has_more(0 if answers else _SECONDS_BEFORE_IDLE)):
            with heart.waiting():
                result = launched.popleft()()
                check()
                if answers:
                    wire.send(result.words.tobytes())
        else:
            heart.activity = WORKING if launched else IDLE
            step = decode(bytes(wire.receive()))
            heart.activity, heart.steps = WORKING, heart.steps + 1
            masks = functools.partial(_receive_masks, wire, heart) if answers and step.masked else None
            launched.append(runner.launch(step, masks))
