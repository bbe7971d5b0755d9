"""Turns the exceptions of the hub's client into a reason and a fix."""

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from ..errors import brief

_RATE_LIMITED = "the hub is limiting the rate of requests (status 429), and still did after several tries"


def cause_of(error: Exception) -> BaseException:
    """The library reports most failures as a file that is not in the cache."""
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


def is_absence(cause: BaseException) -> bool:
    of_the_model = isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404 and not of_the_model


def _status(error: errors.HfHubHTTPError) -> str:
    return f"the hub answered with status {error.response.status_code}"


def _is_rate_limit(cause: BaseException) -> bool:
    return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 429


def _explain_rate_limit() -> tuple[str, str]:
    sign_in = "set HF_TOKEN, which has higher limits, or " * (huggingface_hub.get_token() is None)
    return _RATE_LIMITED, f"{sign_in}start again in a few minutes; if the cache holds the model, set HF_HUB_OFFLINE=1"


def _explain_gate(name: str, error: errors.GatedRepoError) -> tuple[str, str]:
    accept = f"accept its terms at huggingface.co/{name}"
    if huggingface_hub.get_token() is None:
        return "the model is gated, and no token is set", f"{accept}, and set HF_TOKEN"
    if error.response.status_code == 401:
        return "the model is gated, and the hub does not know the token", f"{accept}, and renew HF_TOKEN"
    because = "the model is gated, and the token has no access to it"
    return because, f"{accept} with the token's account, and let the token read gated models"


def explain_opening(
    name: str, first_files: Sequence[str], revision: str | None, cause: BaseException
) -> tuple[str, str]:
    check_name = "check the name; for a private or gated model, set HF_TOKEN"
    if isinstance(cause, errors.GatedRepoError):
        return _explain_gate(name, cause)
    if _is_rate_limit(cause):
        return _explain_rate_limit()
    if isinstance(cause, errors.RepositoryNotFoundError):
        return "the hub has no such model, or it is private", check_name
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"it has no revision {revision or 'main'!r}", "give --revision a branch, a tag or a commit that it has"
    if isinstance(cause, errors.HFValidationError):
        return "that is not a valid hub name", "give a folder, or a name of the form OWNER/MODEL"
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        fix = "name a model in transformers' format or in Mistral's"
        return f"the hub has no {' or '.join(first_files)} under that name", fix
    if isinstance(cause, errors.HfHubHTTPError):
        fix = check_name + "; check --revision too" * bool(revision)
        return _status(cause), fix if cause.response.status_code < 429 else "start again later"
    if isinstance(cause, OSError) and cause.filename:
        return f"the cache cannot be written: {brief(cause)}", "give --download-dir a folder that this user may write"
    what = f"its revision {revision!r}" if revision else "it"
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        fix = "unset HF_HUB_OFFLINE, or give --download-dir the cache that holds it"
        return f"{what} is not in the hub's cache, and HF_HUB_OFFLINE is set", fix
    because = f"{what} is not in the hub's cache, and could not be downloaded: {brief(cause)}"
    return because, "check the network and HF_ENDPOINT, or give a folder that holds the model"


def explain_download(name: str, folder: Path, cause: BaseException) -> tuple[str, str]:
    if isinstance(cause, errors.GatedRepoError):
        return _explain_gate(name, cause)
    if _is_rate_limit(cause):
        return _explain_rate_limit()
    fix = (
        f"check the network, HF_TOKEN and the free space under {folder}, then start again; if the cache holds the "
        "whole model, set HF_HUB_OFFLINE=1"
    )
    return _status(cause) if isinstance(cause, errors.HfHubHTTPError) else brief(cause), fix
