"""The fleet at a glance, for `tokenyard status`."""

from ..protocol import inference_pb2 as api
from .fleet import Fleet
from .link import Link


def describe_fleet(fleet: Fleet, ready: bool) -> api.GetStatusResponse:
    status, models = api.GetStatusResponse(ready=ready), fleet.models.values()
    for model in models:
        status.models.add(
            names=model.info.model.names,
            ready=model.ready,
            queued=model.waiting,
            paused=len(model.paused),
            prompt_tokens=model.meters.prompt_tokens,
            cached_tokens=model.meters.cached_tokens,
            generated_tokens=model.meters.generated_tokens,
        )
    for _, worker in sorted(fleet.workers.links.items()):
        peer = _describe(worker, [model.name for model in models if worker in model.workers])
        if worker.connected:
            peer.fingerprint, peer.cached_blocks = worker.fingerprint, len(worker.cached)
            peer.source, peer.weights, peer.max_model_len = worker.info.source, worker.info.weights, worker.context
            peer.load.CopyFrom(worker.load)
            peer.load.waiting = worker.waiting  # A worker reports new requests only after a step, which may be long.
        status.workers.append(peer)
    for _, link in sorted(fleet.tokenizers.links.items()):
        status.tokenizers.append(
            _describe(link, [each.name for each in models if each.text and link in each.text.links])
        )
    for listed, peers in ((status.workers, fleet.workers), (status.tokenizers, fleet.tokenizers)):
        for target, why in peers.unresolved.items():
            listed.add(address=target, state="unusable", problem=why)
    return status


def _describe(link: Link, models: list[str]) -> api.PeerStatus:
    state = "leaving" if link.leaving else "unusable" if link.problem else "ready" if link.connected else "connecting"
    problem = "" if link.absence == "drained" else link.problem
    return api.PeerStatus(
        address=link.address, state=link.absence or state, problem=problem, models=models, answers=len(link.answers)
    )
