"""Adapters across a fleet of real processes: their names, loading at run time, the prefix cache and failover."""

import asyncio
import json

import pytest

from tests.support import rigged
from tests.support.random_adapters import write_adapter
from tests.support.servers import free_port, wait_for
from tokenyard import AsyncClient

ASK = {"prompt": "The oak, the elm and the ash stood by the river all winter.", "max_tokens": 12, "ignore_eos": True}


@pytest.fixture
def fleet(processes, long_model, tiny_tokenizer, tmp_path, brake):
    """A router for two addresses, and a function that starts a worker at one of them."""
    ports = [free_port(), free_port()]
    for seed, name in enumerate(["sql", "chess", "poems"]):
        write_adapter(long_model, tmp_path / "adapters" / name, seed)

    def worker(number, *flags):
        own = "--served-model-name=tiny", "--cpu-threads=1", "--max-model-len=2048", f"--port={ports[number]}"
        return processes.service("worker", long_model, *own, *flags, program=rigged.PROGRAM, cwd=tmp_path)

    def router():
        return processes.router(tiny_tokenizer, *(f"127.0.0.1:{port}" for port in ports))

    return router, worker


def post(front, route, **body):
    response = front.send(f"/v1/{route}_lora_adapter", body).getresponse()
    text = response.read().decode()
    return response.status, text if response.status == 200 else json.loads(text)["error"]["message"]


def tokens(front, model, **more):
    return front.complete(**ASK | more, model=model)["choices"][0]["token_ids"]


def listed(front):
    status, reply = front.call("/v1/models")
    return {card["id"]: card["parent"] for card in reply["data"]} if status == 200 else {}


def test_an_adapter_is_chosen_by_model_in_every_api_and_survives_a_killed_worker(fleet, brake):
    router, worker = fleet
    flags = "--enable-lora", "--lora-modules", "sql=adapters/sql", '{"name": "chess", "path": "adapters/chess"}'
    workers, front = [worker(number, *flags, "--max-loras=1") for number in range(2)], router()
    front.await_peers(2)
    front.await_health(200)
    assert listed(front) == {"tiny": None, "sql": "tiny", "chess": "tiny"}
    answers = {name: tokens(front, name) for name in listed(front)}
    assert len({*map(tuple, answers.values())}) == 3 and tokens(front, None) == answers["tiny"]
    turn = {"model": "sql", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    for route, body in (
        ("chat/completions", turn),
        ("messages", turn),
        ("responses", {"model": "sql", "input": "Hi", "max_output_tokens": 1}),
    ):
        assert front.call(f"/v1/{route}", body)[1]["model"] == "sql"

    async def all_at_once():
        async def ask(name):
            async with AsyncClient(front.grpc_address, model=name, api_key="") as client:
                return list((await client.generate(temperature=0, **ASK)).token_ids)

        return await asyncio.gather(*map(ask, [*answers] * 4))

    assert asyncio.run(all_at_once()) == [*answers.values()] * 4
    assert post(front, "load", lora_name="poems", lora_path="adapters/poems")[1].endswith("--allowed-lora-sources")
    assert post(front, "unload", lora_name="sql")[1].endswith("--allowed-lora-sources")

    long = ASK | {"model": "sql", "max_tokens": 100, "seed": 3, "logprobs": 2}
    expected = front.stream(**long).whole()
    brake.touch()
    stream = front.stream(**long).read(5)
    (busy,) = (each for each in workers if front.peers()[each.address]["answers"])
    busy.popen.kill()
    brake.unlink()
    assert stream.whole() == expected and front.metric("tokenyard_requests_moved_total") == 1


def test_a_load_reaches_a_later_worker_outlasts_its_router_and_never_meets_stale_blocks(
    fleet, long_model, tmp_path, brake
):
    router, worker = fleet
    first, front = worker(0, "--allowed-lora-sources=adapters"), router()
    front.await_health(200)
    assert post(front, "load", lora_name="sql", lora_path="adapters/sql") == (
        200,
        "Success: LoRA adapter 'sql' added successfully.",
    )
    old = tokens(front, "sql")
    for body, said in [
        ({"lora_name": "sql", "lora_path": "adapters/chess"}, "set load_inplace"),
        ({"lora_name": "tiny", "lora_path": "adapters/chess"}, "is the name of a model"),
        ({"lora_name": "a\nb", "lora_path": "adapters/chess"}, "printable characters"),
        ({"lora_name": "other", "lora_path": str(long_model)}, "not within any"),
        ({"lora_name": "other", "lora_path": "adapters"}, "there is no adapter_config.json"),
        ({"lora_name": "other"}, "lora_path"),
    ]:
        status, message = post(front, "load", **body)
        assert status == 400 and said in message

    # New weights at the old path. An answer that is under way keeps the old ones.
    expected = front.stream(**(long := ASK | {"model": "sql", "max_tokens": 60, "temperature": 0})).whole()
    brake.touch()
    stream = front.stream(**long).read(2)
    write_adapter(long_model, tmp_path / "adapters/sql", seed=1)
    assert post(front, "load", lora_name="sql", lora_path="adapters/sql", load_inplace=True)[0] == 200
    brake.unlink()
    reply = front.complete(**ASK, model="sql")
    assert stream.whole() == expected and reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert post(front, "load", lora_name="chess", lora_path="adapters/chess")[0] == 200
    same = front.complete(**ASK, model="chess")  # It has the same weights, so it shares their blocks.
    assert same["choices"] == reply["choices"] and same["usage"]["prompt_tokens_details"]["cached_tokens"] == 48
    assert (new := reply["choices"][0]["token_ids"]) != old
    assert post(front, "load", lora_name="poems", lora_path="adapters/poems")[0] == 200
    assert post(front, "unload", lora_name="chess")[0] == 200 and post(front, "unload", lora_name="chess")[0] == 404

    front.process.popen.kill()
    write_adapter(long_model, tmp_path / "adapters/poems", seed=9)
    front = router()
    worker(1, "--allowed-lora-sources=adapters", "--lora-modules=chess=adapters/chess")
    front.process.expect("cannot load 'poems': its files have changed")
    first.popen.kill()
    wait_for(lambda: len(front.peers()) == 1, "the loss")
    assert tokens(front, "sql") == new and front.call("/v1/completions", ASK | {"model": "chess"})[0] == 404


def test_a_request_goes_to_the_worker_that_has_its_adapter_on_the_device(fleet):
    router, worker = fleet
    for number in range(2):
        worker(number, "--lora-modules", "sql=adapters/sql", "chess=adapters/chess", "--max-loras=1")
    front, places = router(), {"sql": set(), "chess": set()}
    front.await_peers(2)
    front.await_health(200)
    for turn, name in enumerate(["sql", "chess", "chess", "sql", "sql", "sql", "chess", "chess"]):
        before = front.peers()
        tokens(front, name, prompt=f"{turn} {ASK['prompt']}")
        places[name] |= {
            at for at, peer in front.peers().items() if peer["cached_blocks"] > before[at]["cached_blocks"]
        }
    assert len(places["sql"]) == len(places["chess"]) == 1 and places["sql"] != places["chess"]
