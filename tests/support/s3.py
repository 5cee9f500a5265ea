"""A real S3 server on loopback, behind a relay that can drop connections."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

from mmprep.storage import remote, retry


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        relay, doomed = self.server, False
        with suppress(OSError), socket.create_connection(relay.behind) as server:
            while ready := select.select([self.request, server], [], [], 60)[0]:
                if not (data := ready[0].recv(1 << 20)):
                    return
                if ready[0] is server:
                    relay.sent += len(data)
                    self.request.sendall(data[:-1] if doomed else data)
                    if doomed:
                        return
                    continue
                if data[:4] in (b"GET ", b"PUT ", b"HEAD", b"DELE"):
                    relay.requests.append(line := data.partition(b" HTTP")[0].decode())
                    doomed = relay.drops(line)
                server.sendall(data)


@contextmanager
def s3_server():
    """Gives the relay. Its `drops` says, from a request such as `GET /bucket/a`, whether the answer
    is to be cut off. `files` reaches the bucket `bucket` without the relay."""
    import s3fs
    from moto.moto_api._internal import moto_api_backend
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay)
    relay.behind, relay.daemon_threads, relay.block_on_close = (
        server.get_host_and_port(),
        True,
        False,
    )
    relay.requests, relay.sent, relay.drops = [], 0, lambda _: False
    threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
            patch.delenv(name, raising=False)
        # So that it is mmprep's own retries that are tested.
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        patch.setattr(retry, "PAUSES", (0, 0))
        remote._system.cache_clear()
        remote._connected.cache_clear()
        direct = "http://{}:{}".format(*relay.behind)
        relay.files = s3fs.S3FileSystem(endpoint_url=direct, use_listings_cache=False)
        relay.files.mkdir("bucket")
        try:
            yield relay
        finally:
            remote._system.cache_clear()
            remote._connected.cache_clear()
            relay.shutdown()
            relay.server_close()
            server.stop()
            moto_api_backend.reset()  # Its buckets outlive a server.
