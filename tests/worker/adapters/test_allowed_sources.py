import pytest

from tokenyard.common.errors import RequestError
from tokenyard.worker.adapters.allowed_sources import allowed_source


@pytest.fixture
def places(tmp_path, monkeypatch):
    for folder in ("adapters/sql", "adapters-private/sql", "team/shadow"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "adapters/out").symlink_to(tmp_path / "adapters-private/sql")
    monkeypatch.chdir(tmp_path)
    return [str(tmp_path / "adapters"), "s3://bucket/loras/", "hf://team"]


def test_what_is_within_a_named_place_is_allowed(places):
    assert allowed_source("adapters/../adapters/sql/", places) == f"{places[0]}/sql"
    assert allowed_source("s3://bucket/loras/sql", places) == "s3://bucket/loras/sql"
    assert allowed_source("team/sql", places) == allowed_source("hf://team/sql", places) == "team/sql"


@pytest.mark.parametrize(
    "given",
    [
        *("adapters-private/sql", "adapters/../adapters-private/sql", "adapters/out", "missing", "~", "adapters/\0"),
        *("s3://bucket/loras-private/sql", "s3://bucket/loras/../other", "s3://other/loras/sql", "S3://other/sql"),
        *("teams/sql", "team/shadow", "team/../other", "hf://adapters/sql", "http://127.0.0.1/adapters"),
    ],
)
def test_all_else_gets_the_same_refusal(places, given):
    with pytest.raises(RequestError, match="not within any of the server's --allowed-lora-sources"):
        allowed_source(given, places)
