"""`tokenyard run-batch`. Whatever can be checked without the model is checked before it is loaded."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import BinaryIO

import uvloop

from ...cli.arguments.flags import declared
from ...cli.commands.batch_settings import BatchSettings
from ...cli.commands.serve import Services
from ...common.errors import Diagnosis
from ...common.settings.parallel import ParallelSettings
from ...common.settings.router import RouterSettings
from ...common.settings.tokenizer import TokenizerSettings
from ...common.settings.worker import WorkerSettings
from ...supervision.console.display import Display, open_display
from ..server.connection import Connection
from ..server.private_server import PrivateServer
from .disk_map import DiskMap
from .files import Output, cannot_write, open_input, reading, shown, writing
from .journal import Journal
from .progress import Progress
from .requests import BadLine, read_requests
from .results import OrderedWriter
from .runner import Runner

# A run is resumed only with the same values of these. Other flags may change, such as those for memory and parallelism.
_SHAPE_ANSWERS = {
    *("--seed", "--revision", "--hf-overrides", "--generation-config", "--override-generation-config", "--tokenizer"),
    *("--chat-template", "--default-chat-template-kwargs", "--tool-call-parser", "--reasoning-parser"),
}


def run_batch(
    model: str,
    router: RouterSettings,
    worker: WorkerSettings,
    parallel: ParallelSettings,
    tokenizer: TokenizerSettings,
    batch: BatchSettings,
) -> None:
    if not (batch.input_file and batch.output_file):
        raise Diagnosis(
            "the command line is not valid",
            where="reading the command line",
            because=f"{'--output-file' if batch.input_file else '--input-file'} is missing",
            fix="give both files, as in `tokenyard run-batch -i requests.jsonl -o results.jsonl --model MODEL`",
        )
    services = Services(model, router, worker, parallel.resolved(), tokenizer)
    display = open_display(router.log_format, router.log_level, "run-batch")
    with contextlib.ExitStack() as stack:
        stack.callback(display.close)
        requests = stack.enter_context(open_input(batch.input_file, batch.output_tmp_dir))
        total = _count(requests, batch.input_file)
        stack.enter_context(writing(batch.output_file))
        output = stack.enter_context(contextlib.closing(Output(batch.output_file, batch.output_tmp_dir)))
        if output.is_same_as(requests.fileno()):
            raise cannot_write(output.place, "it is also the input", "give another --output-file")
        journal = stack.enter_context(contextlib.closing(Journal(output.journal_path)))
        journal.require_same(_flags_that_shape_answers(services))
        stack.enter_context(_explaining_interruption(journal, display))
        if total:
            with PrivateServer(services, display, keeps_address=batch.enable_metrics) as server:
                progress = uvloop.run(_answer(server, batch, requests, total, output, journal, display))
        else:
            output.begin()
            progress = Progress(0, display, may_draw=False)
        output.finish()
        journal.finish()
        progress.summarize(shown(output.place))
    if total and progress.failed == total:
        fix = "correct the requests; the output has the error of each"
        raise Diagnosis("every request failed", where="running the batch", because=progress.first_failure, fix=fix)


def _count(requests: BinaryIO, place: str) -> int:
    """A file without one request is some other kind of file. It is not worth loading a model, or losing the output."""
    total, good, first_bad = 0, 0, None
    with reading(place):
        for line in read_requests(requests):
            total += 1
            if isinstance(line, BadLine):
                first_bad = first_bad or line
            else:
                good += 1
        if first_bad and not good:
            raise ValueError(f"none of its lines is a request; line {first_bad.line}: {first_bad.reason}")
    return total


def _flags_that_shape_answers(services: Services) -> dict[str, object]:
    return {
        name: getattr(settings, field.name)
        for settings in (services.router, services.worker, services.tokenizer)
        for name, field, _ in declared(settings)
        if name in _SHAPE_ANSWERS
    }


@contextlib.contextmanager
def _explaining_interruption(journal: Journal, display: Display) -> Iterator[None]:
    """SIGTERM stops the run as Ctrl-C does. Every answer is in the journal as soon as it is whole."""
    status = 128 + signal.SIGINT

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal status
        status = 128 + number
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        if journal.has_answers and journal.path:
            display.say(f"Stopped. The answers so far are in {journal.path}. Run the same command to go on.", "warning")
        sys.exit(status)


async def _answer(
    server: PrivateServer,
    batch: BatchSettings,
    requests: BinaryIO,
    total: int,
    output: Output,
    journal: Journal,
    display: Display,
) -> Progress:
    router = server.services.router
    async with Connection(server) as connection:
        weights = (await connection.get("/status"))["workers"][0]["weights"]
        journal.require_same({"the weights": weights}, ". The checkpoint, -tp, --quantization or the back end differs")
        if journal.has_answers:
            display.say(f"Going on from the answers in {journal.path}.")
        display.close()  # What it has to say must be out before the bar is drawn.
        output.begin()
        with (
            contextlib.closing(DiskMap()) as waiting,
            contextlib.closing(Progress(total, display, may_draw=router.log_format == "text")) as progress,
        ):
            runner = Runner(connection, journal, OrderedWriter(output.file, waiting), progress, router.seed)
            await runner.run(read_requests(requests), batch.max_inflight or server.usual_requests_in_flight)
    return progress
