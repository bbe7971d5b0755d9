"""Requests that go on in the background while a test changes the containers."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import wait_for

REQUEST = {"prompt": "Oak", "temperature": 1, "seed": 1, "ignore_eos": True}
_MOST_TOKENS = 200_000
_MOST_REQUESTS = 100_000


def tokens_of(router, count):
    return router.complete(**REQUEST, max_tokens=count)["choices"][0]["token_ids"]


class LongAnswer:
    """It would take hours, so it is under way whenever the test acts. It is read as it comes, to stay on its worker."""

    def __init__(self, router):
        self._stream, self._enough = router.stream(**REQUEST, max_tokens=_MOST_TOKENS), threading.Event()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.token_ids = self._stream.token_ids

    def __enter__(self):
        self.check_it_goes_on()
        return self

    def __exit__(self, *_):
        self._enough.set()
        self._reader.join()
        self._stream.close()

    def check_it_goes_on(self):
        """For more tokens than a router holds back for a slow reader."""
        goal = len(self.token_ids) + 1100
        wait_for(lambda: len(self.token_ids) >= goal or not self._reader.is_alive(), "more tokens")
        assert len(self.token_ids) >= goal and not self._stream.error, self._stream.error

    def _read(self):
        while not self._enough.is_set():
            goal = len(self._stream.token_ids) + 1
            if len(self._stream.read(goal).token_ids) < goal:
                return


@contextlib.contextmanager
def short_answers(router, length):
    """Asks for one after another, and gives the list that they are added to. Any that fails fails the test."""
    answers, enough = [], threading.Event()

    def ask():
        while not enough.wait(0.05) and len(answers) < _MOST_REQUESTS:
            answers.append(tokens_of(router, length))

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            yield answers
        finally:
            enough.set()
            asking.result()
