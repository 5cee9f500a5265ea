"""Remote media, from a server on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import pytest

from mmprep.ingest.locate import download
from tests.support.pipeline import command, ingest, rejects, write_jsonl
from tests.support.samples import content, ingested


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        first = self.server.asked.count(self.path) == 1
        status = {"/gone": 404, "/moved": 302, "/ftp": 302, "/busy": 503 if first else 200}
        self.send_response(status.get(self.path, 200))
        self.send_header("Location", "/a" if self.path == "/moved" else "ftp://127.0.0.1/a")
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
