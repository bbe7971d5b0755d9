"""`tokenyard run-batch`, as a process. Most runs have no tokenizer, which makes their starts cheap."""

import http.server
import json
import os
import pty
import re
import signal
import subprocess
import termios
import threading
import urllib.request

import psutil
import pytest
from openai.types.chat import ChatCompletion

from tests.support.checkpoints import write_checkpoint
from tests.support.servers import PATIENCE, free_port, has_ended, only_diagnosis, wait_for

IDS_ONLY = "--skip-tokenizer-init"
CHAT = {"messages": [{"role": "user", "content": "Ærø"}], "max_tokens": 6, "seed": 3, "return_token_ids": True}


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def ids_line(number, tokens=4, **more):
    body = {"prompt": [1 + number % 200, 7], "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
    return line(f"r{number}", **body | more)


def results_in(path):
    return [json.loads(each) for each in path.read_bytes().splitlines()]


def tokens_in(results):
    return [(each["custom_id"], each["response"]["body"]["choices"][0]["token_ids"]) for each in results]


@pytest.fixture
def batch(processes, tmp_path, long_model):
    """Starts a run on in.jsonl, after writing `lines` to it."""

    def start(*flags, lines=None, model=long_model, **options):
        if lines is not None:
            start.input.write_text("".join(f"{each}\n" for each in lines))
        files = ("-i", start.input, "-o", start.output)
        return processes.start("run-batch", *files, "--model", model, "--cpu-threads=1", *flags, **options)

    start.input, start.output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    start.journal = tmp_path / "out.jsonl.progress"
    return start


def await_results(batch, run, count):
    def has_them():
        assert run.popen.poll() is None, run.output
        return batch.output.exists() and batch.output.read_bytes().count(b"\n") >= count

    wait_for(has_them, f"{count} results")


def test_results_are_the_servers_in_order_and_bad_lines_fail_alone(batch, tiny, tiny_server):
    completion = {"prompt": "Oak", "max_tokens": 40, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    lines = [
        line("long", model="tiny", **completion),
        "",
        '{"custom_id": "cut", "url"',
        line("chat", "/v1/chat/completions", **CHAT),
        line("hot", prompt="Oak", top_p=5),
        line("files", "/v1/files"),
        line(7, "/chat/completions", stream=True, **CHAT),
        line("chat", "/v1/chat/completions", model="gpt-4o", **CHAT),
        line("responses", "/v1/responses", input="Ærø", max_output_tokens=6, seed=3, background=True),
        line("messages", "/v1/messages", model="tiny", stream=True, **CHAT),
        line("no messages", "/v1/messages", model="tiny", max_tokens=6),
    ]
    batch.input.write_text("\r\n".join(lines), "utf-8-sig")
    batch.output.write_text("An earlier output.\n" * 1000)
    run = batch("--served-model-name=tiny", "--max-model-len=64", "--preemption-mode=swap", model=tiny)
    assert run.wait() == 0, run.output
    long, cut, chat, hot, files, azure, other_model, responses, messages, no_messages = results = results_in(
        batch.output
    )

    assert [each["custom_id"] for each in results[:7]] == ["long", None, "chat", "hot", "files", 7, "chat"]
    assert long["response"]["body"]["choices"] == tiny_server.complete(**completion)["choices"]
    for each in (chat, azure):
        assert (each["error"], each["response"]["status_code"]) == (None, 200)
        assert ChatCompletion.model_validate(each["response"]["body"]).id.endswith(each["response"]["request_id"])
        assert each["response"]["body"]["choices"] == tiny_server.call("/v1/chat/completions", CHAT)[1]["choices"]
    for each, number, said in ((cut, 3, "JSON"), (hot, 5, "top_p"), (files, 6, "/v1/chat/"), (other_model, 8, "tiny")):
        assert each["error"]["line"] == number and re.match(f"line {number}: .*{said}", each["error"]["message"])
        assert f"Line {number} failed" in run.output
    text = chat["response"]["body"]["choices"][0]["message"]["content"]
    assert responses["response"]["body"]["output"][0]["content"][0]["text"] == text
    assert responses["response"]["body"]["store"] is False, "the router's memory must not grow with the file"
    assert messages["response"]["body"]["content"][0]["text"] == text
    assert no_messages["error"]["message"].startswith("line 11: messages")
    assert (cut["response"], hot["response"]["status_code"]) == (None, 400)
    assert hot["response"]["body"]["error"]["param"] == "top_p"
    assert "Line 8 repeats the custom_id" in run.output and re.search("10 results.* 5 answered.* 5 failed", run.output)
    assert sorted(os.listdir(batch.output.parent)) == ["in.jsonl", "out.jsonl"]


@pytest.mark.slow
def test_it_goes_on_where_it_stopped_and_leaves_no_process(batch, tmp_path):
    endless, flags = {"tokens": 1_000_000}, (IDS_ONLY, "--seed=5", "--max-inflight=2")
    lines = [ids_line(number) for number in range(9)] + [ids_line(0)]  # The copy must get an answer of its own.
    assert batch(*flags, "--max-inflight=9", lines=lines).wait() == 0
    expected = tokens_in(results_in(batch.output))
    assert expected[0] != expected[-1]

    kept = []
    for stop, status, at in ((signal.SIGKILL, -9, 2), (signal.SIGINT, 130, 4), (signal.SIGTERM, 143, 6)):
        batch.output.unlink()
        run = batch(*flags, lines=[*lines[:at], ids_line(98, **endless), ids_line(99, **endless), *lines[at:]])
        await_results(batch, run, at)
        if stop == signal.SIGKILL:
            assert "another run-batch is using it" in only_diagnosis(batch(*flags))
        children = psutil.Process(run.popen.pid).children(recursive=True)
        run.popen.send_signal(stop)
        assert run.wait() == status and len(children) == 2 and "Traceback" not in run.output
        assert stop == signal.SIGKILL or ("Run the same command" in run.output and all(map(has_ended, children)))
        wait_for(lambda: all(map(has_ended, children)), "the services to end")  # noqa: B023
        assert results_in(batch.output)[: len(kept)] == kept, "with their ids and times, so none was made again"
        kept = results_in(batch.output)

    assert "--seed 5, and this run has 6" in only_diagnosis(batch(IDS_ONLY, "--seed=6"))
    other_model = write_checkpoint(tmp_path / "other", "Llama", seed=1)
    refusal = only_diagnosis(batch(*flags, model=other_model))
    assert "the weights" in refusal and "-tp" in refusal and results_in(batch.output) == kept
    run = batch(*flags, lines=lines)
    assert run.wait() == 0 and re.search("4 answered in .* s, 6 taken from an earlier run, 0 failed", run.output)
    assert results_in(batch.output)[:6] == kept and tokens_in(results_in(batch.output)) == expected
    assert not batch.journal.exists()


@pytest.mark.slow
def test_a_long_answer_stalls_nothing_and_killed_services_lose_nothing(batch):
    port = free_port()

    def finished_requests():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            return sum(map(float, re.findall(r"(?m)^vllm:request_success_total\S* (\S+)", response.read().decode())))

    lines = [ids_line(0, tokens=12000, seed=1), *map(ids_line, range(1, 30))]
    run = batch(IDS_ONLY, "--max-inflight=2", "--enable-metrics", f"--port={port}", lines=lines)
    run.expect("Loaded")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models")
    wait_for(lambda: finished_requests() >= 10, "the short answers")
    services = run.children()
    services["worker"].kill()
    assert not batch.output.read_bytes(), "they wait for the first"
    services["router"].kill()
    assert run.wait() == 0, run.output
    assert [len(tokens) for _, tokens in tokens_in(results_in(batch.output))] == [12000] + [4] * 29


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(batch):
    """The first answer is the last to end, so every other result has to wait for it."""
    padded = [line("x" * 100_000 + str(number), prompt=[1], max_tokens=1) for number in range(350)]
    lines = [ids_line(0, tokens=1_000_000), *padded[:50], "a marker", *padded[50:], "another"]
    run = batch(IDS_ONLY, "--max-inflight=8", lines=lines)

    def peak_megabytes(at_line):
        run.expect(f"Line {at_line} failed")
        with open(f"/proc/{run.popen.pid}/status") as status:
            return int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) >> 10

    early, late = peak_megabytes(52), peak_megabytes(353)
    assert late - early < 10  # The results in between have 30, and so have their requests.


def test_it_reads_and_writes_urls_and_keeps_its_answers_if_the_upload_fails(batch, tmp_path):
    uploads, content = [], f"{ids_line(1)}\n{ids_line(2)}\n".encode()

    class Store(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(content), content))

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.wfile.write(b"HTTP/1.0 %s\r\n\r\n" % (b"403 Forbidden" if "expired" in self.path else b"200 OK"))

    with http.server.HTTPServer(("127.0.0.1", 0), Store) as store:
        threading.Thread(target=store.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{store.server_port}"
        flags = IDS_ONLY, f"--output-tmp-dir={tmp_path / 'tmp'}", "-i", f"{url}/in", "-o"
        said = only_diagnosis(batch(*flags, f"{url}/out?signature=expired"))
        assert f"cannot write the results to {url}/out\n" in said and "403" in said and "expired" not in said
        assert batch(*flags, f"{url}/out?signature=new").wait() == 0
        store.shutdown()
    assert uploads[0] == uploads[1] and uploads[0].count(b"token_ids") == 4 and not os.listdir(tmp_path / "tmp")


def test_it_works_between_pipes_with_a_bar_on_the_terminal(batch, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal}
    run = batch(IDS_ONLY, "-i", "/dev/stdin", "-o", "/dev/stdout", f"--output-tmp-dir={tmp_path}", **streams)
    printed, _ = run.popen.communicate(f"{ids_line(1)}\n{ids_line(2)}".encode(), PATIENCE)
    assert [json.loads(each)["custom_id"] for each in printed.splitlines()] == ["r1", "r2"]
    shown = b""
    while b"Wrote 2 results" not in shown:
        shown += os.read(screen, 1 << 16)
    assert re.search(rb"Requests: 100%.* 2/2", shown)
    os.close(screen), os.close(terminal)


def test_an_empty_file_needs_no_model(batch):
    assert batch(lines=["", " "], model="absent").wait() == 0 and batch.output.read_bytes() == b""


@pytest.mark.parametrize(
    ("flags", "lines", "said"),
    [
        ("", None, "cannot read the batch .*No such file"),
        ("", ["[", '  {"custom_id": "a"}', "]"], "none of its lines is a request; line 1: "),
        ("-o in.jsonl", [ids_line(1)], "it is also the input"),
        ("-o absent/out.jsonl", [ids_line(1)], "cannot write the results to .*No such file"),
        ("-o None", [ids_line(1)], "--output-file is missing"),
        ("--model absent", [ids_line(1)], "cannot open the model 'absent'"),
        ("--nnodes 2 --node-rank 1 --master-addr 127.0.0.1", [ids_line(1)], "run `tokenyard serve` on this one"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_harms_no_file(batch, tmp_path, flags, lines, said):
    batch.output.write_text("earlier")
    assert re.search(said, only_diagnosis(batch(IDS_ONLY, *flags.split(), lines=lines, cwd=tmp_path)), re.DOTALL)
    assert batch.output.read_text() == "earlier" and not batch.journal.exists()
    assert lines is None or batch.input.read_text().splitlines() == lines


def test_a_run_in_which_every_request_fails_ends_with_an_error(batch):
    said = only_diagnosis(batch(IDS_ONLY, lines=[ids_line(1, model="gpt-4o")]))
    assert "every request failed" in said and "line 1: model: " in said and len(results_in(batch.output)) == 1
