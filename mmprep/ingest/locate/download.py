"""Downloading media that annotations give by URL. Only --allow-remote leads here."""

import http.client
import ipaddress
import socket
import tempfile
import time
import urllib.request
from collections.abc import Collection
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit

from mmprep import __version__
from mmprep.errors import BadSample, RunError
from mmprep.storage.retry import retrying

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


def _addresses(url: str) -> list[IpAddress]:
    try:
        found = socket.getaddrinfo(urlsplit(url).hostname, None, proto=socket.IPPROTO_TCP)
    except socket.gaierror:
        return []  # A proxy may know the name. Otherwise the request itself fails.
    return [ipaddress.ip_address(entry[4][0]) for entry in found]


def _require_allowed(url: str, sent_by: str | None = None) -> None:
    if urlsplit(url).scheme not in ("http", "https"):
        raise _Refused("only http and https are fetched")
    if why := refusal_reason(_addresses(url), _addresses(sent_by) if sent_by else ()):
        raise _Refused(why)


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: Any, *arguments: Any) -> Any:
        _require_allowed(arguments[-1], req.full_url)
        return super().redirect_request(req, *arguments)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, HTTPError):
        return error.code in (408, 429) or error.code >= 500
    if isinstance(error, ValueError | http.client.InvalidURL):
        return False
    return isinstance(error, OSError | http.client.HTTPException)


def _rejection(url: str, error: Exception) -> BadSample:
    if isinstance(error, HTTPError):
        cause = f"HTTP {error.code}"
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
        self._opener = urllib.request.build_opener(_CheckedRedirects)
        self._opener.addheaders = [("User-Agent", f"mmprep/{__version__}")]

    def __call__(self, url: str) -> IO[bytes]:
        """The content, in a temporary file that the caller closes."""
        file = tempfile.SpooledTemporaryFile(1 << 18)  # noqa: SIM115
        try:
            retrying(lambda: self._copy(quote(url, safe=_URL_SIGNS), file), _is_transient, PAUSES)
        except (_Refused, ValueError, OSError, http.client.HTTPException) as error:
            file.close()
            raise _rejection(url, error) from None
        file.seek(0)
        return file

    def _copy(self, url: str, file: IO[bytes]) -> None:
        _require_allowed(url)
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
