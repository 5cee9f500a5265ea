"""Remote media, from a server on loopback."""

import socket
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from types import SimpleNamespace
from urllib.parse import quote, unquote

import pytest

from mmprep import storage
from mmprep.errors import BadSample, RunError
from mmprep.ingest.locate import download
from mmprep.storage import retry
from tests.support.pipeline import command, ingest, rejects, write_jsonl
from tests.support.samples import content, ingested


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        first = self.server.asked.count(self.path) == 1
        status = {"/gone": 404, "/moved": 302, "/ftp": 302, "/busy": 503 if first else 200}
        name, _, given = unquote(self.path).partition("?")
        status |= {"/to": 302, "/wait": 429 if first else 200}
        self.send_response(status.get(name, 200))
        self.send_header("Location", given or ("/a" if name == "/moved" else "ftp://127.0.0.1/a"))
        self.send_header("Retry-After", given)
        claimed = {"/cut": 999, "/huge": 1 << 40}.get(self.path, len(self.path))
        self.send_header("Content-Length", str(claimed))
        self.end_headers()
        self.wfile.write(self.path.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_nothing_is_fetched_unless_it_is_allowed(server, tmp_path):
    file = write_jsonl(
        tmp_path / "a.jsonl", [{"text": "x"}, {"url": f"{server.url}/a", "text": "x"}]
    )
    assert len(ingested(file)) == 1
    assert "--allow-remote" in rejects(tmp_path / "out")[0]["message"]
    assert ingested(file, check_media=False)[1]["messages"][0]["content"][0]["path"].endswith("/a")
    assert server.asked == []


def test_no_spelling_of_a_url_is_looked_up_unless_it_is_allowed(server, tmp_path):
    urls = [f" {server.url}/a", f"{server.url}/a.ark:5", f"{server.url}\\a"]
    records = [{"text": "x"}, *({"audio": url, "text": "x"} for url in urls)]
    for check in (True, False):
        result = command(
            "ingest",
            write_jsonl(tmp_path / "a.jsonl", records),
            "-o",
            tmp_path / str(check),
            *["--no-check-media"] * (not check),
        )
        assert (result.returncode, server.asked) == (0, [])


def test_a_remote_root_allows_nothing_outside_itself(server, tmp_path):
    paths = ["%2e%2e/private/a.jpg", "../private/b.jpg?x", f"{server.url}/set/../c.jpg"]
    file = write_jsonl(
        tmp_path / "a.jsonl", [{"text": "x"}, *({"image": p, "text": "x"} for p in paths)]
    )
    assert (len(ingested(file, media_root=f"{server.url}/set")), server.asked) == (1, [])


def test_downloads_are_stored_and_each_failure_is_one_reject(server, tmp_path):
    paths = ["/a", "/moved", "/busy", "/é b", "/gone", "/cut", "/huge", "/ftp"]
    records = [{"url": server.url + path, "text": "x"} for path in paths]
    image = {"image_name": "absent.jpg", "raw_url": f"{server.url}/raw", "matched_text_index": 0}
    records.append({"text_list": ["x"], "image_info": [image]})
    found = ingested(write_jsonl(tmp_path / "a.jsonl", records), allow_remote=True)
    held = [content(sample["messages"][0]["content"][0]) for sample in found]
    assert held == [b"/a", b"/a", b"/busy", b"/%C3%A9%20b", b"/raw"]
    causes = ["HTTP 404", "closed early", "larger than", "only http"]
    for cause, reject in zip(causes, rejects(tmp_path / "out"), strict=True):
        reason = "unreachable" if cause == "closed early" else "remote_media"
        assert (reject["reason"], cause in reject["message"]) == (reason, True)
    assert [server.asked.count(path) for path in ("/gone", "/cut")] == [1, 3]
    ingest(tmp_path / "a.jsonl", tmp_path / "out", allow_remote=True, retry_rejects=True)
    assert server.asked.count("/cut") == 6


@pytest.mark.parametrize(
    ("address", "sent_by", "allowed"),
    [
        ("127.0.0.1", [], True),
        ("10.0.0.1", ["10.0.0.2"], True),
        ("10.0.0.1", ["1.2.3.4"], False),
        ("169.254.1.1", [], False),
        ("::ffff:169.254.1.1", [], False),
    ],
)
def test_the_rule_for_addresses(address, sent_by, allowed):
    """Only the rule is called: nothing is sent anywhere."""
    why = download.refusal_reason([ip_address(address)], list(map(ip_address, sent_by)))
    assert (why is None) == allowed


def test_a_host_that_the_rule_refuses_is_not_asked(server, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_METADATA", {ip_address("127.0.0.1")})
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "x"}, {"url": server.url, "text": "x"}])
    assert (len(ingested(file, allow_remote=True)), server.asked) == (1, [])


@pytest.fixture
def names(server, monkeypatch):
    """A look-up that knows only loopback. 127.0.0.2 stands in for a metadata address."""
    known = {"127.0.0.1": ["127.0.0.1"], "open.test": ["127.0.0.1"], "closed.test": ["127.0.0.2"]}

    def look_up(host, port, *_, **__):
        if host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        address = known[host].pop(0) if len(known[host]) > 1 else known[host][0]
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, port))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(download, "_METADATA", {ip_address("127.0.0.2")})
    monkeypatch.setenv("no_proxy", "*")
    return known


@pytest.mark.parametrize("proxied", [False, True])
@pytest.mark.parametrize("host", ["closed.test", "%63losed.test", "closed%2etest"])
def test_the_host_that_would_be_contacted_is_checked(host, proxied, names, server, monkeypatch):
    if proxied:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", server.url)
    fetch, port = download.Downloader(), server.server_port
    assert fetch(f"http://%6fpen.test:{port}/a").read().endswith(b"/a")
    urls = [f"http://{host}:{port}/a", f"http://{host}%3A{port}/a"]
    if not proxied:
        urls.append(f"{server.url}/to?{quote(urls[0])}")
    for url in urls:
        with pytest.raises(BadSample, match="cloud metadata address"):
            fetch(url)
    assert len(server.asked) == 2 - proxied


def test_a_name_cannot_lead_elsewhere_once_it_is_checked(names, server):
    names["fickle.test"] = ["127.0.0.1", "127.0.0.2"]
    assert download.Downloader()(f"http://fickle.test:{server.server_port}/a").read() == b"/a"


def test_a_redirect_is_judged_by_the_address_that_sent_it(names, server, monkeypatch):
    judged = []
    monkeypatch.setattr(download, "refusal_reason", lambda *both: judged.append(both))
    download.Downloader()(f"{server.url}/moved")
    here = [ip_address("127.0.0.1")]
    assert judged == [(here, ()), (here, here)]


@pytest.fixture
def slept(monkeypatch):
    """The pauses, which pass on a clock of their own."""
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, time=lambda: 1e9, monotonic=lambda: sum(pauses))
    for module in (download, retry):
        monkeypatch.setattr(module, "time", clock)
    return pauses


@pytest.mark.parametrize(
    ("asked", "seconds"),
    [("7", 7), (formatdate(1e9 + 30, usegmt=True), 30), ("soon", 0), ("-5", 0)],
)
def test_a_server_is_given_the_pause_that_it_asks_for(asked, seconds, server, slept):
    assert download.Downloader()(f"{server.url}/wait?{asked}").read().startswith(b"/wait")
    assert (sum(slept), len(server.asked)) == (seconds, 2)


def test_a_host_that_asks_for_a_long_pause_is_left_alone(server, slept):
    fetch = download.Downloader()
    for path, cause in (("/wait?3600", "request to wait 3,600 s"), ("/a", "a long pause")):
        with pytest.raises(BadSample, match=f"{cause}.*--retry-rejects"):
            fetch(server.url + path)
    assert (slept, server.asked) == ([], ["/wait?3600"])


def test_storage_waits_as_its_server_asks(server, slept):
    assert (storage.read(f"{server.url}/wait?7"), slept) == (b"/wait?7", [7])
    with pytest.raises(RunError, match="must wait 3,600 s"):
        storage.read(f"{server.url}/wait?3600")
