"""All of a router's workers and tokenizers, grouped by the model that they serve."""

import asyncio

from ...common.errors import Failure, RequestError, quoted, unavailable
from ...common.lifecycle.heartbeat import HEARTBEAT_SECONDS
from ...common.lifecycle.reporter import Reporter
from ...common.net.api_keys import peer_metadata
from ...common.net.tls import peer_identity
from ...common.settings.router import PeerSettings, RouterSettings
from ...protocol import worker_pb2
from ..peers.compatibility import check_workers_agree, serves, tokenizers_differ
from ..peers.discovery import Peers
from ..peers.link import LinkContext
from ..peers.tokenizer_link import TokenizerLink
from ..peers.worker_link import WorkerLink
from ..records.answer import Answer
from ..records.delta import Delta
from .dispatcher import Dispatcher
from .tokenizer_pool import TokenizerPool

_MOST_NAMED = 32


class Fleet:
    def __init__(self, settings: RouterSettings, peers: PeerSettings, reporter: Reporter) -> None:
        self.changed = asyncio.Event()  # Set when a worker or a tokenizer comes or goes.
        self.models: dict[str, Dispatcher] = {}  # By first served name. A model stays after its workers have gone.
        self._settings, self._reporter = settings, reporter
        metadata = peer_metadata(settings.api_key)
        context = LinkContext(reporter, self._regroup, settings.hang_timeout, peer_identity(settings), metadata)
        self.workers = Peers(
            "worker",
            peers.worker_address,
            lambda at, name: WorkerLink(at, name, context, self._accept_worker),
            reporter,
        )
        self.tokenizers = Peers(
            "tokenizer", peers.tokenizer_address, lambda at, name: TokenizerLink(at, name, context, self), reporter
        )

    async def run(self) -> None:
        await asyncio.gather(self.workers.run(), self.tokenizers.run(), self._fail_overdue())

    def served(self) -> list[Dispatcher]:
        """The models that have a worker, or are still waiting for one to come back."""
        if models := [model for model in self.models.values() if not model.given_up]:
            return models
        raise unavailable("no worker is ready")

    def find(self, name: str, task: str = "") -> Dispatcher:
        """By its own name or an adapter's. That may be empty if only one model is served, or only one does the task."""
        served = self.served()
        if not name and len(able := [model for model in served if task in model.tasks] or served) == 1:
            return able[0]
        named = [model for model in served if name in model.info.model.names]
        if name and (named := named or [model for model in served if model.has_adapter(name)]):
            return next((model for model in named if model.workers), named[0])
        if any(name in model.info.model.names or model.adapters.digest_of(name) for model in self.models.values()):
            raise unavailable(f"no worker for {quoted(name)} is ready")
        names = [each for model in served for each in (*model.info.model.names, *model.adapter_names)]
        has = f"this server has {', '.join(names[:_MOST_NAMED])}{', and more' * (len(names) > _MOST_NAMED)}"
        if not name:
            raise RequestError("model", f"it is missing, and {has}")
        raise RequestError("model", f"{quoted(name)} is not served here; {has}", Failure.NOT_FOUND)

    def finish_or_pause(self, answer: Answer) -> None:
        self.models[answer.prompt.model].finish_or_pause(answer)

    def fail(self, answer: Answer, error: RequestError) -> None:
        self.models[answer.prompt.model].fail(answer, error)

    def on_tokenizer_lost(self, answer: Answer, undecoded: Delta | None) -> None:
        if pool := self.models[answer.prompt.model].tokenizers:
            pool.move(answer, undecoded)

    async def _fail_overdue(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for model in self.models.values():
                model.fail_overdue()

    def _accept_worker(self, address: str, info: worker_pb2.WorkerInfo) -> Dispatcher:
        """Return the dispatcher of a new worker's model. Raise LinkBroken if it does not match the model's others."""
        names = info.model.names
        replicas = [link for link in self.workers.links.values() if link.open and {*link.info.model.names} & {*names}]
        for replica in replicas:
            check_workers_agree(info, replica.info)
        self._report_differences(address, info, replicas)
        if (model := self.models.get(names[0])) is None:
            model = self.models[names[0]] = Dispatcher(info, self._settings)
        if not replicas:
            model.info, model.sources = info, set()
        model.sources.add(info.source)
        return model

    def _report_differences(self, address: str, info: worker_pb2.WorkerInfo, replicas: list[WorkerLink]) -> None:
        if unlike := [link.address for link in replicas if link.fingerprint != info.model.fingerprint]:
            self._reporter.notice(
                f"The worker at {address} has another fingerprint than the one at {unlike[0]}: their weights, types "
                "or kernels differ. Both are used, so the same request may get different tokens, and neither can go "
                "on with the other's answers.",
                "warning",
            )
        if len(lengths := {info.model.max_model_len, *(link.max_model_len for link in replicas)}) > 1:
            self._reporter.notice(
                f"The workers' contexts range from {min(lengths)} to {max(lengths)} tokens, so requests get the least."
            )

    def _regroup(self) -> None:
        """Give each model its workers and tokenizers. It runs whenever one of them comes, drains or goes."""
        tokenizers = [link for link in self.tokenizers.links.values() if link.open]
        mismatches: dict[TokenizerLink, str] = {}
        for model in self.models.values():
            if model.tokenizers:
                own = [link for link in tokenizers if serves(link.info, model.info, model.sources)]
                mismatches |= _use_those_that_agree(model.tokenizers, own)
            model.set_workers([link for link in self.workers.links.values() if link.listener is model])
        self._report_unused(tokenizers, mismatches)
        self.changed.set()

    def _report_unused(self, tokenizers: list[TokenizerLink], mismatches: dict[TokenizerLink, str]) -> None:
        """`mismatches` has an entry for each tokenizer that belongs to a model, which is empty if it is in use."""
        models = self.models.values()
        without_tokenizer = [
            each.name for each in models if each.workers and each.tokenizers and not each.ready_tokenizers
        ]
        for link in tokenizers:
            if mismatches.get(link):
                link.report_problem(mismatches[link])
            elif link in mismatches:
                link.clear_problem()
            elif without_tokenizer:
                link.report_problem(
                    f"no worker serves its model, {quoted(link.info.names[0])}; "
                    f"if it is for {quoted(without_tokenizer[0])}, give it that as --served-model-name"
                )


def _use_those_that_agree(pool: TokenizerPool, links: list[TokenizerLink]) -> dict[TokenizerLink, str]:
    """Return how each link differs from a tokenizer that is already in use, or from the first if none is."""
    standard = next((link for link in pool.links if link in links), None) or next(iter(links), None)
    mismatches = {link: tokenizers_differ(link.info, standard.info) for link in links if standard}
    pool.set_links([link for link in links if not mismatches[link]])
    return mismatches
