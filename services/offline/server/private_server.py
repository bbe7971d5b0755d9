"""Runs what `tokenyard serve` runs, but supervised by a thread of this process, and with an API key that only it knows.

The services exit when that thread does, so they cannot outlive this process, however it ends.
"""

import concurrent.futures
import contextlib
import dataclasses
import os
import secrets
import threading
from typing import Self

from ...cli.arguments.flags import secret_variables
from ...cli.commands.serve import Services, to_flags
from ...common.net.ports import allow_many_connections, join_address
from ...common.settings.parallel import refusal
from ...protocol import report_pb2
from ...supervision.console.display import Console
from ...supervision.supervisor import Supervisor

_UNBOUNDED = 10**9  # The caller bounds its own requests, so the router's queue need not.


class PrivateServer:
    def __init__(self, services: Services, display: Console, keeps_address: bool = False) -> None:
        """Return once the model is ready, or raise a diagnosis. With `keeps_address`, --host and --port apply."""
        if services.parallel.node_rank:
            because, fix = "only machine 0 takes requests", "run `tokenyard serve` on this one, with the same flags"
            raise refusal("an offline job cannot run with a --node-rank above 0", because, fix)
        self.key = secrets.token_urlsafe()
        router = dataclasses.replace(
            services.router,
            host=services.router.host if keeps_address else "127.0.0.1",
            port=services.router.port if keeps_address else 0,
            grpc_port=0,
            api_key=(self.key,),
            ssl_certfile=None,
            ssl_keyfile=None,
            max_queued_requests=_UNBOUNDED,
            enable_request_id_headers=True,
        )
        self.services = dataclasses.replace(services, router=router)
        self.services.check(display)
        allow_many_connections()
        self._display, self._owner = display, os.getpid()
        self._failure: Exception | None = None
        self._url = concurrent.futures.Future[str]()
        env = secret_variables(router) | secret_variables(services.worker)
        self._supervisor = Supervisor(router, display, to_flags, self._on_ready, env)
        self._thread = threading.Thread(target=self._supervise, name="tokenyard supervisor", daemon=True)
        self._thread.start()
        try:
            self.url = self._url.result()
        except BaseException:
            self.close()
            raise

    @property
    def usual_requests_in_flight(self) -> int:
        """Enough to fill every replica's batch, with as many again that are ready to take their places."""
        return 2 * self.services.worker.max_num_seqs * self.services.parallel.data_parallel_size

    def check_running(self) -> None:
        """Raise the diagnosis of a service that could not be started again."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Stop the services, and wait until they have exited. In a forked copy of this process, it does nothing."""
        if os.getpid() == self._owner:
            self._supervisor.interrupt()
            if threading.current_thread() is not self._thread:  # The garbage collector may call this on any thread.
                self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _supervise(self) -> None:
        try:
            with contextlib.closing(self._supervisor):
                self.services.run(self._supervisor)
            self._failure = RuntimeError("the services have been stopped")
        except Exception as error:
            self._failure = error
        if not self._url.done():
            self._url.set_exception(self._failure)

    def _on_ready(self, ports: report_pb2.Listening, router: report_pb2.Ready, summary: str) -> None:
        host = self.services.router.host
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self._display.say(f"Loaded {router.model}: {summary}")
        self._url.set_result(f"http://{join_address(reachable, ports.http_port)}")
