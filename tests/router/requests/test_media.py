"""The guards on images' URLs. Nothing here connects to anything but the test's own servers, on loopback."""

import base64
import contextlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest
import uvloop

from tokenyard.common.errors import Diagnosis, Failure, RequestError
from tokenyard.common.requests.limits import MAX_IMAGE_BYTES, MAX_REDIRECTS
from tokenyard.common.settings.router import RouterSettings
from tokenyard.protocol.common_pb2 import Message
from tokenyard.router.records.memory import MemoryBudget, Reservation
from tokenyard.router.requests.media import images, web
from tokenyard.router.requests.media.addresses import is_public

FILE = b"\xfb\xff the router does not look inside"
FIRST, SECOND = "127.0.0.1", "127.0.0.2"
ALLOWED = {"allowed_media_domains": (FIRST,)}

PUBLIC = "1.1.1.1 172.32.0.1 100.128.0.1 223.255.255.255 2606:4700::1111 ::ffff:1.1.1.1 64:ff9b::101:101"
NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 127.0.0.1 127.255.0.9 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 169.254.169.254 100.64.0.1
    100.100.100.200 168.63.129.16 192.0.0.9 192.0.2.1 192.88.99.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 fe80::1 fe80::1%eth0 fc00::1 fd00:ec2::254 fec0::1 ff02::1 ff0e::1 2001:db8::1 3fff::1
    ::ffff:127.0.0.1 ::ffff:a9fe:a9fe ::127.0.0.1 64:ff9b::7f00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1
    127.1 2130706433 0x7f.0.0.1 0177.0.0.1 localhost
"""


def test_only_addresses_on_the_internet_are_public():
    assert [each for each in PUBLIC.split() if not is_public(each)] == []
    assert [each for each in NOT_PUBLIC.split() if is_public(each)] == []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, name, rest = f"{self.path}/".split("/", 2)
        with contextlib.suppress(ConnectionError):
            getattr(self, f"get_{name}")(unquote(rest[:-1]))

    def begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def get_image(self, size):
        self.begin(200)
        self.wfile.write(bytes(int(size)) if size else FILE)

    def get_echo(self, _):
        self.begin(200)
        self.wfile.write(self.path.encode())

    def get_declared(self, size):
        self.begin(200, Content_Length=size)

    def get_endless(self, _):
        self.begin(200)
        while True:
            self.wfile.write(bytes(1 << 20))

    def get_trickle(self, _):
        self.begin(200)
        while not self.server.ended.wait(0.02):
            self.wfile.write(b"x")

    def get_silent(self, _):
        self.server.ended.wait()

    def get_status(self, status):
        self.begin(int(status))

    def get_garbage(self, _):
        self.wfile.write(b"SSH-2.0 private words\r\n\r\n")

    def get_to(self, url):
        self.begin(302, Location=url)

    def get_hops(self, left):
        self.get_to(f"/hops/{int(left) - 1}" if int(left) > 1 else "/image")

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    def __init__(self, host):
        super().__init__((host, 0), Handler)
        self.url, self.connections, self.ended = f"http://{host}:{self.server_port}", 0, threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def redirect(self, url):
        return f"{self.url}/to/{quote(url, safe='')}"

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()


@pytest.fixture
def site():
    with Site(FIRST) as site:
        yield site


@pytest.fixture
def inner():
    """A server that no request may reach."""
    with Site(SECOND) as site:
        yield site
        assert not site.connections


def load(*urls, most=8, memory=None, **settings):
    """Whatever happens, the memory must be given back."""
    memory = memory or MemoryBudget(1 << 30)
    message, before = Message(parts=[{"text": "Look"}, *({"image_url": url} for url in urls)]), memory.used

    async def run():
        async with images.Images(RouterSettings(**settings), memory).loaded([message], most):
            return [part.image for part in message.parts[1:]]

    try:
        return uvloop.run(run())
    finally:
        assert memory.used == before


def refusal(url, **settings):
    """It follows a good image, and must be named."""
    with pytest.raises(RequestError) as caught:
        load("data:image/png;base64,AAAA", url, **settings)
    assert (caught.value.field, caught.value.failure) == ("messages[0].content[2]", Failure.INVALID)
    return caught.value.reason


@pytest.mark.parametrize("host", [SECOND, f"[::ffff:{SECOND}]", f"user@{SECOND}", "0x7f.0.0.2"])
@pytest.mark.parametrize("scheme", ["http", "HTTPS"])
def test_an_address_that_is_not_public_is_refused_before_any_connection(inner, scheme, host):
    assert "no public address" in refusal(f"{scheme}://{host}:{inner.server_port}/image")


@pytest.mark.parametrize("host", ["127.2", "2130706434", "0177.0.0.2"])
def test_old_notations_of_an_address_do_not_get_round_the_check(inner, host):
    assert refusal(f"http://{host}:{inner.server_port}/image")


def test_a_redirect_from_a_public_address_is_checked_too(site, inner, monkeypatch):
    monkeypatch.setattr(web, "is_public", lambda address: address == FIRST)
    assert load(site.redirect("/image")) == [FILE]
    reason = refusal(site.redirect(f"{inner.url}/image"))
    assert reason.startswith(f"the URL that it redirects to names '{SECOND}', which has no public address")


def test_allowed_domains_are_the_only_ones_also_after_a_redirect(site, inner, monkeypatch):
    assert load(f"{site.url}/image", site.redirect(f"{site.url}/image"), **ALLOWED) == [FILE, FILE]
    monkeypatch.setattr(web, "is_public", lambda _: True)
    disguised = f"http://{FIRST}@{SECOND}:{inner.server_port}/image"
    for url in (f"{inner.url}/image", site.redirect(f"{inner.url}/image"), disguised):
        assert f"names '{SECOND}', which is not among --allowed-media-domains" in refusal(url, **ALLOWED)


def test_a_signed_url_is_sent_as_it_was_written_also_after_a_redirect(site):
    signed = "/echo/a%40b%2Cc%2fd.png?key=a%2Fb%3A%7E&as=inline%3B+name%2A%3D%27a%27"
    urls = site.url + signed, site.redirect(signed), site.redirect(site.url + signed), f"{site.url}/echo/é b#part"
    assert load(*urls, **ALLOWED) == [signed.encode()] * 3 + [b"/echo/%C3%A9%20b"]


def test_a_proxy_in_the_environment_is_not_used(site, inner, monkeypatch):
    monkeypatch.setenv("http_proxy", inner.url)
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("NO_PROXY", raising=False)
    assert load(f"{site.url}/image", **ALLOWED) == [FILE]


def test_a_redirect_cannot_lead_to_a_file(site, tmp_path):
    (tmp_path / "a").write_bytes(FILE)
    reason = refusal(site.redirect(f"file://{tmp_path}/a"), allowed_local_media_path=str(tmp_path), **ALLOWED)
    assert "not an http: or https: URL" in reason


def test_the_limits_on_size_and_redirects_are_exact(site):
    whole, redirected = load(f"{site.url}/image/{MAX_IMAGE_BYTES}", f"{site.url}/hops/{MAX_REDIRECTS}", **ALLOWED)
    assert (len(whole), redirected) == (MAX_IMAGE_BYTES, FILE)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        (f"image/{MAX_IMAGE_BYTES + 1}", "the image is over the limit of 20 MiB"),
        (f"declared/{MAX_IMAGE_BYTES + 1}", "the image is over the limit of 20 MiB"),
        ("endless", "the image is over the limit of 20 MiB"),
        (f"hops/{MAX_REDIRECTS + 1}", "its URL redirects more than 5 times"),
        ("declared/10", f"'{FIRST}' did not send a whole HTTP response"),
        ("garbage", f"'{FIRST}' did not send a whole HTTP response"),
        ("status/404", "its URL gave the status 404"),
        ("status/302", "its URL gave the status 302"),
        ("to/http%3A%2F%2F%5B", "the URL that it redirects to is not valid"),
    ],
)
def test_a_bad_response_is_refused_and_never_quoted(site, path, reason):
    assert refusal(f"{site.url}/{path}", **ALLOWED) == reason


def test_a_server_without_tls_is_refused_for_https(site):
    assert "does not speak TLS" in refusal(site.url.replace("http", "https"), **ALLOWED)


@pytest.mark.parametrize("path", ["silent", "trickle"])
def test_the_deadline_is_for_the_whole_fetch(site, monkeypatch, path):
    monkeypatch.setattr(images, "MAX_FETCH_SECONDS", 0.2)
    assert refusal(f"{site.url}/{path}", **ALLOWED) == "the image did not arrive within 0.2 s"


def test_a_requests_images_are_limited_together_and_so_are_all_requests(site):
    with pytest.raises(RequestError, match="the request's images are over the limit of 96 MiB"):
        load(*[f"{site.url}/image/{MAX_IMAGE_BYTES}"] * 5, **ALLOWED)
    other = Reservation(memory := MemoryBudget(3000))
    other.grow(2000)
    with pytest.raises(RequestError) as caught:
        load(f"{site.url}/image/2000", memory=memory, **ALLOWED)
    assert (caught.value.failure, caught.value.retry_after) == (Failure.OVERLOADED, 1)
    other.release()
    assert load(f"{site.url}/image/2000", memory=memory, **ALLOWED) == [bytes(2000)]


@pytest.mark.parametrize(("most", "reason"), [(1, "at most 1 .*--limit-mm-per-prompt"), (0, "no images.*image=0")])
def test_too_many_images_are_refused_before_any_is_fetched(inner, most, reason):
    with pytest.raises(RequestError, match=rf"messages\[0].content\[{most + 1}]: .*{reason}"):
        load(*[f"{inner.url}/image"] * 2, most=most, allowed_media_domains=(SECOND,))


def test_a_data_url_is_read_however_its_base64_is_written():
    plain = base64.b64encode(FILE).decode()
    encodings = [plain, plain.rstrip("="), base64.urlsafe_b64encode(FILE).decode(), f"{plain[:8]}\r\n{plain[8:]}\n"]
    encodings += [escaped := quote(plain, safe=""), escaped.replace("%2B", "%2b").replace("%2F", "%2f")]
    assert load(*(f"DATA:image/x;base64,{each}" for each in encodings)) == [FILE] * len(encodings)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("data:image/png,AAAA", "must start like data:image/png;base64,"),
        ("data:image/png;base64,AA*é", "not valid base64"),
        ("data:image/png;base64," + "A" * (28 << 20), "over the limit of 20 MiB"),
        ("/a/path.png", "must start with data:, http:, https: or file:"),
        ("", "must start with data:"),
        ("http:///a", "not an http: or https: URL with a host"),
        ("http:" + "a" * 20_000, "more than 16384 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_url_is_refused(url, reason):
    assert reason in refusal(url)


@pytest.fixture
def folder(tmp_path):
    for name in ("media/sub/an é.png", "media-private/secret", "secret"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(FILE)
    links = {"media/within": "sub/an é.png", "media/out": "../secret", "media/up": "..", "alias": "media"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "media/pipe")
    with (tmp_path / "media/large").open("wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    return tmp_path / "media"


def test_files_are_read_only_with_the_flag(folder):
    urls = [(folder / name).as_uri() for name in ("sub/an é.png", "within", "sub/../within", "../alias/within")]
    assert load(*urls, allowed_local_media_path=str(folder.with_name("alias"))) == [FILE] * 4
    assert "needs a server with --allowed-local-media-path" in refusal(urls[0])


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        *((path, "not within") for path in ("../secret", "%2e%2e/secret", "sub/..%2F../secret", "out", "up/secret")),
        *((path, "not within") for path in ("../media-private/secret", "../absent", "within%00")),
        *((path, "not name a plain file") for path in ("pipe", "sub", "")),
        ("absent", "No such file"),
        ("large", "over the limit of 20 MiB"),
    ],
)
def test_nothing_but_a_plain_file_within_the_folder_is_read(folder, path, reason):
    assert reason in refusal(f"file://{folder}/{path}", allowed_local_media_path=str(folder))


@pytest.mark.parametrize("path", ["out", "up/secret"])
def test_a_link_that_appears_after_the_check_is_not_followed(folder, monkeypatch, path):
    monkeypatch.setattr(os.path, "realpath", lambda path, **_: os.fspath(path))
    assert "cannot be read" in refusal(f"file://{folder}/{path}", allowed_local_media_path=str(folder))


@pytest.mark.parametrize("host", ["https://example.com", "example.com:80", "example.com/a", "*.example.com", ""])
def test_a_flag_that_could_match_no_host_stops_the_start(host):
    with pytest.raises(Diagnosis, match="is not a host"):
        load(allowed_media_domains=(host,))


def test_a_folder_that_is_not_there_stops_the_start(tmp_path):
    with pytest.raises(Diagnosis, match="is not a folder"):
        load(allowed_local_media_path=str(tmp_path / "absent"))


def test_hosts_are_compared_in_one_form():
    hosts = ["Example.COM.", "bücher.example", "[::1]"]
    assert list(map(web.host_name, hosts)) == ["example.com", "xn--bcher-kva.example", "::1"]
