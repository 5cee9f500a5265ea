"""Downloading media that annotations give by URL. Only --allow-remote leads here."""

import http.client
import ipaddress
import socket
import tempfile
import time
import urllib.request
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit

from mmprep import __version__
from mmprep.errors import BadSample, RunError
from mmprep.storage.retry import LONGEST_PAUSE, retry_after, retrying

MAX_BYTES = 4 << 30
MAX_SECONDS = 600
SILENCE_SECONDS = 20
PAUSES = (0.5, 2.0)
"""Seconds to wait before each retry of a transient failure."""
_URL_SIGNS = "%/:=&?~#+!$,;'@()*[]"
"""These stay as they are when a URL is quoted."""

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
_METADATA = {ipaddress.ip_address(address) for address in ("fd00:ec2::254", "100.100.100.200")}
"""Cloud services that hand out credentials, other than those at link-local addresses."""


class _Refused(Exception):
    """Another try would end the same way."""


def refusal_reason(
    addresses: Collection[IpAddress], sent_by: Collection[IpAddress] = ()
) -> str | None:
    """Why a host at these addresses may not be asked. `sent_by` redirected there."""
    plain = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
    if any(address.is_link_local or address in _METADATA for address in plain):
        return "it leads to a link-local or cloud metadata address"
    if any(address.is_global for address in sent_by) and not all(a.is_global for a in plain):
        return "a public host redirects it into the local network"
    return None


def _addresses(found: Iterable[Any]) -> list[IpAddress]:
    """From the entries of `getaddrinfo`."""
    return [ipaddress.ip_address(entry[4][0]) for entry in found]


class _Guard(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Checks the host that is contacted, however the URL spells it.

    The name is looked up once, and the connection goes to the addresses that were checked. Only a
    proxy makes a look-up of its own. A request's `sent_by` are the addresses that redirected it.
    """

    def do_open(self, http_class: Any, req: Any, **options: Any) -> Any:
        def check(found: Iterable[Any]) -> None:
            req.addresses = _addresses(found)
            if why := refusal_reason(req.addresses, getattr(req, "sent_by", ())):
                raise _Refused(why)

        def connect(address: tuple[str, int], *arguments: Any) -> socket.socket:
            check(found := socket.getaddrinfo(*address, proto=socket.IPPROTO_TCP))
            for entry in found[:-1]:
                with suppress(OSError):
                    return socket.create_connection((str(entry[4][0]), address[1]), *arguments)
            return socket.create_connection((str(found[-1][4][0]), address[1]), *arguments)

        def connection(*arguments: Any, **keywords: Any) -> Any:
            made = http_class(*arguments, **keywords)
            made._create_connection = connect
            return made

        target = urllib.request.Request(req.full_url).host  # With its escapes resolved.
        if req.host == target and not req.has_proxy():
            return super().do_open(connection, req, **options)
        try:
            check(socket.getaddrinfo(urlsplit(f"//{target}").hostname, None))
        except socket.gaierror:
            check([])  # The proxy may know the name.
        return super().do_open(http_class, req, **options)


def _require_http(url: str) -> None:
    if urlsplit(url).scheme not in ("http", "https"):
        raise _Refused("only http and https are fetched")


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: Any, *arguments: Any) -> Any:
        _require_http(arguments[-1])
        redirected: Any = super().redirect_request(req, *arguments)
        redirected.sent_by = req.addresses
        return redirected


class _Resting(ConnectionError):
    """The host has asked for a longer pause than a run waits."""


def _is_transient(error: Exception) -> bool:
    if isinstance(error, HTTPError):
        return error.code in (408, 429) or error.code >= 500
    if isinstance(error, ValueError | http.client.InvalidURL):
        return False
    return isinstance(error, OSError | http.client.HTTPException)


def _rejection(url: str, error: Exception) -> BadSample:
    if isinstance(error, HTTPError):
        asked = retry_after(error)
        cause = f"HTTP {error.code}" + f", with a request to wait {asked:,.0f} s" * (asked > 0)
    else:
        cause = str(error if isinstance(error, ValueError) else getattr(error, "reason", error))
    transient = _is_transient(error)
    fix = "--retry-rejects tries it again" if transient else "correct or remove it"
    return BadSample(
        "unreachable" if transient else "remote_media",
        f"{url[:200]} cannot be downloaded ({cause[:200]}); {fix}",
    )


class Downloader:
    def __init__(self) -> None:
        self._opener = urllib.request.build_opener(_Guard, _CheckedRedirects)
        self._opener.addheaders = [("User-Agent", f"mmprep/{__version__}")]
        self._resting: dict[str, float] = {}
        """By host, when the pause that it has asked for ends. That holds for all its URLs."""

    def __call__(self, url: str) -> IO[bytes]:
        """The content, in a temporary file that the caller closes."""
        file = tempfile.SpooledTemporaryFile(1 << 18)  # noqa: SIM115
        try:
            retrying(
                lambda: self._copy_in_turn(quote(url, safe=_URL_SIGNS), file),
                lambda error: _is_transient(error) and not isinstance(error, _Resting),
                PAUSES,
            )
        except (_Refused, ValueError, OSError, http.client.HTTPException) as error:
            file.close()
            raise _rejection(url, error) from None
        file.seek(0)
        return file

    def _copy_in_turn(self, url: str, file: IO[bytes]) -> None:
        host = urlsplit(url).netloc
        if (left := self._resting.get(host, 0) - time.monotonic()) > LONGEST_PAUSE:
            raise _Resting("its host has asked for a long pause")
        if left > 0:
            time.sleep(left)
        try:
            self._copy(url, file)
        except HTTPError as error:
            if _is_transient(error) and (asked := retry_after(error)):
                self._resting[host] = time.monotonic() + asked
            raise

    def _copy(self, url: str, file: IO[bytes]) -> None:
        _require_http(url)
        file.seek(0)
        file.truncate()
        deadline = time.monotonic() + MAX_SECONDS
        with self._opener.open(url, timeout=SILENCE_SECONDS) as response:
            while file.tell() + (response.length or 0) <= MAX_BYTES:
                if time.monotonic() > deadline:
                    raise _Refused(f"it takes over {MAX_SECONDS} s")
                if not (block := response.read1(1 << 20)):
                    if response.length:
                        raise ConnectionError("the connection closed early")
                    return
                try:
                    file.write(block)
                except OSError as error:
                    raise RunError(
                        f"a download cannot be held in a temporary file: {error}"
                    ) from None
        raise _Refused(f"it is larger than {MAX_BYTES >> 30} GiB")
