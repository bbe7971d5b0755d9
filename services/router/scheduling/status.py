"""Describes the fleet, for GetStatus, `/status` and `tokenyard status`."""

from ...protocol import inference_pb2 as api
from ..peers.link import Link
from .fleet import Fleet


def describe_fleet(fleet: Fleet, ready: bool) -> api.GetStatusResponse:
    status, models = api.GetStatusResponse(ready=ready), fleet.models.values()
    for model in models:
        status.models.add(
            names=model.info.model.names,
            tasks=model.tasks,
            adapters=model.adapter_names,
            ready=model.ready,
            queued=model.waiting,
            paused=len(model.paused),
            prompt_tokens=model.stats.prompt_tokens,
            cached_tokens=model.stats.cached_tokens,
            generated_tokens=model.stats.generated_tokens,
        )
    for _, worker in sorted(fleet.workers.links.items()):
        peer = _describe(worker, [model.name for model in models if worker in model.workers])
        if worker.connected:
            peer.fingerprint, peer.cached_blocks = worker.fingerprint, len(worker.cached)
            peer.source, peer.weights, peer.max_model_len = (
                worker.info.source,
                worker.info.weights,
                worker.max_model_len,
            )
            peer.role = worker.info.role or "both"
            peer.load.CopyFrom(worker.load)
            peer.load.waiting = worker.waiting  # A worker reports new requests only after a step, which may be long.
        status.workers.append(peer)
    for _, link in sorted(fleet.tokenizers.links.items()):
        status.tokenizers.append(
            _describe(link, [each.name for each in models if each.tokenizers and link in each.tokenizers.links])
        )
    for listed, peers in ((status.workers, fleet.workers), (status.tokenizers, fleet.tokenizers)):
        for target, why in peers.unresolved.items():
            listed.add(address=target, state="unusable", problem=why)
    return status


def _describe(link: Link, models: list[str]) -> api.PeerStatus:
    problem = "" if link.outage == "drained" else link.problem
    return api.PeerStatus(
        address=link.address, state=_state_of(link), problem=problem, models=models, answers=len(link.answers)
    )


def _state_of(link: Link) -> str:
    if link.outage:
        return link.outage
    if link.leaving:
        return "leaving"
    if link.problem:
        return "unusable"
    return "ready" if link.connected else "connecting"
