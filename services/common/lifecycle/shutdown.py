"""How a service's process is asked to end, and what runs before it does. Any thread may call these."""

import enum
import queue
from collections.abc import Callable

from ..errors import Diagnosis


class Ending(enum.Enum):
    GRACEFUL = enum.auto()  # SIGTERM: the hooks run first.
    AT_ONCE = enum.auto()


# The process's main thread reads these. A diagnosis is reported, and ends the process with status 1.
requests: queue.SimpleQueue[Ending | Diagnosis] = queue.SimpleQueue()
_hooks: list[Callable[[], object]] = []


def before_exit(hook: Callable[[], object]) -> None:
    """On SIGTERM, run `hook` while the service's own thread goes on, and exit with 0 once it has returned.

    Hooks run one by one, the last registered first. Each must bound its own time.
    """
    _hooks.append(hook)


def run_hooks() -> None:
    while _hooks:
        _hooks.pop()()
