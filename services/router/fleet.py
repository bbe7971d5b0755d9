"""All of a router's workers and tokenizers, sorted by the model that they serve."""

import asyncio

from ..common.errors import Failure, RequestError, quoted, unavailable
from ..common.lifecycle.reporter import Reporter
from ..common.net.api_keys import peer_token
from ..common.net.rpc import BEAT_SECONDS
from ..common.net.tls import peer_identity
from ..common.settings.router import PeerSettings, RouterSettings
from ..protocol import worker_pb2
from .agreement import check_workers_agree, serves, tokenizers_differ
from .answer import Answer, Piece
from .discovery import Peers
from .dispatcher import Dispatcher
from .link import LinkContext
from .text_relay import TextRelay
from .tokenizer_link import TokenizerLink
from .worker_link import WorkerLink


class Fleet:
    def __init__(self, settings: RouterSettings, peers: PeerSettings, reporter: Reporter) -> None:
        self.changed = asyncio.Event()  # Set when a worker or a tokenizer comes or goes.
        self.models: dict[str, Dispatcher] = {}  # By first name. One stays after its workers have gone.
        self._settings, self._reporter = settings, reporter
        metadata = tuple(("authorization", f"Bearer {peer_token(key)}") for key in settings.api_key[:1])
        context = LinkContext(reporter, self._sort, settings.hang_timeout, peer_identity(settings), metadata)
        self.workers = Peers(
            "worker", peers.worker_address, lambda at, name: WorkerLink(at, name, context, self._admit), reporter
        )
        self.tokenizers = Peers(
            "tokenizer", peers.tokenizer_address, lambda at, name: TokenizerLink(at, name, context, self), reporter
        )

    async def run(self) -> None:
        await asyncio.gather(self.workers.run(), self.tokenizers.run(), self._fail_overdue())

    def served(self) -> list[Dispatcher]:
        """Those that have a worker, or still expect one."""
        if models := [model for model in self.models.values() if not model.given_up]:
            return models
        raise unavailable("no worker is ready")

    def find(self, name: str) -> Dispatcher:
        served = self.served()
        named = [model for model in served if not name or name in model.info.model.names]
        named = [model for model in named if model.workers] or named if name else named
        if len(named) == 1 or (named and name):
            return named[0]
        if any(name in model.info.model.names for model in self.models.values()):
            raise unavailable(f"no worker for {quoted(name)} is ready")
        has = f"this server has {', '.join(each for model in served for each in model.info.model.names)}"
        if not name:
            raise RequestError("model", f"it is missing, and {has}")
        raise RequestError("model", f"{quoted(name)} is not served here; {has}", Failure.NOT_FOUND)

    def on_enough(self, answer: Answer) -> None:
        self.models[answer.prompt.model].on_enough(answer)

    def fail(self, answer: Answer, error: RequestError) -> None:
        self.models[answer.prompt.model].fail(answer, error)

    def on_tokenizer_lost(self, answer: Answer, textless: Piece | None) -> None:
        if text := self.models[answer.prompt.model].text:
            text.move(answer, textless)

    async def _fail_overdue(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            for model in self.models.values():
                model.fail_overdue()

    def _admit(self, address: str, info: worker_pb2.WorkerInfo) -> Dispatcher:
        names = info.model.names
        others = [link for link in self.workers.links.values() if link.open and {*link.info.model.names} & {*names}]
        for other in others:
            check_workers_agree(info, other.info)
        if unlike := [link.address for link in others if link.fingerprint != info.model.fingerprint]:
            self._reporter.notice(
                f"The worker at {address} has another fingerprint than the one at {unlike[0]}: their weights, types "
                "or kernels differ. Both are used, so the same request may get different tokens, and neither can go "
                "on with the other's answers.",
                "warning",
            )
        if len(lengths := {each.model.max_model_len for each in (info, *(link.info for link in others))}) > 1:
            self._reporter.notice(
                f"The workers' contexts range from {min(lengths)} to {max(lengths)} tokens, so requests get the least."
            )
        if (model := self.models.get(names[0])) is None:
            model = self.models[names[0]] = Dispatcher(info, self._settings)
        if not others:
            model.info, model.sources = info, set()
        model.sources.add(info.source)
        return model

    def _sort(self) -> None:
        tokenizers = [link for link in self.tokenizers.links.values() if link.open]
        objections: dict[TokenizerLink, str] = {}
        for model in self.models.values():
            if model.text:
                own = [link for link in tokenizers if serves(link.info, model.info, model.sources)]
                objections |= _use_those_that_agree(model.text, own)
            model.use([link for link in self.workers.links.values() if link.listener is model])
        lacking = [each.name for each in self.models.values() if each.workers and each.text and not each.text.links]
        for link in tokenizers:
            if link not in objections and lacking:
                link.complain(
                    f"no worker serves its model, {quoted(link.info.names[0])}; if it is for {quoted(lacking[0])}, "
                    "give it that as --served-model-name"
                )
            elif objection := objections.get(link):
                link.complain(objection)
            elif link in objections:
                link.absolve()
        self.changed.set()


def _use_those_that_agree(text: TextRelay, links: list[TokenizerLink]) -> dict[TokenizerLink, str]:
    """Those in use set the standard. Return what is wrong with each, or nothing."""
    standard = next((link for link in text.links if link in links), None) or next(iter(links), None)
    objections = {link: tokenizers_differ(link.info, standard.info) for link in links if standard}
    text.use([link for link in links if not objections[link]])
    return objections
