"""Checks of the router's and the tokenizer's flags, which `serve` and `check` share. They need no model."""

from ...common.errors import Problems
from ...common.net.ports import choose_grpc_port
from ...common.net.tls import api_identity, peer_identity
from ...common.settings.router import RouterSettings
from ...common.settings.shared import HubSettings
from ...common.settings.tokenizer import TokenizerSettings
from ..arguments.flags import declared
from ..arguments.vllm_flags import changes_nothing


def check_router(router: RouterSettings, problems: Problems) -> None:
    """Check that a router with these settings could start on this machine."""
    problems.attempt(choose_grpc_port, router.host, router.port, router.grpc_port)
    problems.attempt(api_identity, router)
    problems.attempt(peer_identity, router)
    if router.allowed_media_domains or router.allowed_local_media_path:
        from ...router.records.memory import MemoryBudget
        from ...router.requests.media.images import Images  # aiohttp is slow to import.

        problems.attempt(Images, router, MemoryBudget(0))


def check_tokenizer_flags(router: RouterSettings, tokenizer: TokenizerSettings, problems: Problems) -> list[str]:
    """Returns a notice if some flags are for a tokenizer that will not run."""
    problems.attempt(router.check_tokenizer_flag, "--tokenizer", tokenizer.tokenizer is not None)
    others = {"--tokenizer", *(name for name, _, _ in declared(HubSettings))}
    given = [name for name, field, _ in declared(tokenizer) if getattr(tokenizer, field.name) != field.default]
    if router.skip_tokenizer_init and (idle := [name for name in given if name not in others]):
        return [changes_nothing(idle, "--skip-tokenizer-init starts no tokenizer")]
    return []
