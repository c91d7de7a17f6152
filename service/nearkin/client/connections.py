"""urllib3 connection pools with proxy support, a separate connect timeout and the key of a local server."""

import base64
import ssl
from collections.abc import Mapping
from typing import Any, override
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from nearkin.local_keys import read_local_key

CONNECT_TIMEOUT_SECONDS = 10
_MAX_IDLE_CONNECTIONS = 32


class ConnectError(Exception):
    """No connection to the server or its proxy was established, so no request was sent."""


class _Connection(HTTPConnection):
    """Caps the timeout while it connects. urllib3's connect timeout would also apply to sending."""

    @override
    def connect(self) -> None:
        send_timeout = self.timeout
        self.timeout = CONNECT_TIMEOUT_SECONDS
        try:
            super().connect()
        except ssl.SSLError:
            raise
        except (OSError, urllib3.exceptions.ConnectTimeoutError) as error:
            proxy = f"through the proxy {self.proxy.netloc}: " if self.proxy else ""
            raise ConnectError(f"{proxy}{error.__cause__ or error}") from error
        finally:
            self.timeout = send_timeout


class _PlainConnection(_Connection):
    """Sends the generated key of a server on this machine, unless the request has a key."""

    _local_key: str | None = None

    @override
    def request(  # type: ignore[override]  # urllib3 narrows the signature of http.client.
        self, method: str, url: str, body: Any = None, headers: Mapping[str, str] | None = None, **flags: bool
    ) -> None:
        headers = headers or {}
        if self.sock is None:
            self.connect()
            self._local_key = None
            if self.sock and not self.proxy and "Authorization" not in headers:
                self._local_key = read_local_key(self.sock)
        if self._local_key:
            headers = {**headers, "Authorization": f"Bearer {self._local_key}"}
        super().request(method, url, body, headers, **flags)


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _PlainPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _PlainConnection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


def create_pool_manager(url: str) -> urllib3.PoolManager:
    """Create the pools for a server. They use the environment's proxy, unless the host is localhost."""
    parts = urlsplit(url)
    proxy_url = getproxies().get(parts.scheme)
    if not proxy_url or parts.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(parts.netloc):
        manager = urllib3.PoolManager(maxsize=_MAX_IDLE_CONNECTIONS)
    else:
        manager = _create_proxy_manager(proxy_url)
    manager.pool_classes_by_scheme = {"http": _PlainPool, "https": _TlsPool}
    return manager


def _create_proxy_manager(proxy_url: str) -> urllib3.ProxyManager:
    if "://" not in proxy_url:
        proxy_url = f"http://{proxy_url}"
    headers = {}
    # urllib3 leaves the credentials of a URL percent-encoded.
    if credentials := urllib3.util.parse_url(proxy_url).auth:
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(credentials)).decode()}"
    return urllib3.ProxyManager(proxy_url, proxy_headers=headers, maxsize=_MAX_IDLE_CONNECTIONS)
