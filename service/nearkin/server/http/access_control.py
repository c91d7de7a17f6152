"""Authorization: API keys, and the checks that protect requests without a key."""

import hmac
import ipaddress
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache

from nearkin.server.config import ServerConfig
from nearkin.server.error_responses import HttpError

type Headers = Mapping[bytes, bytes]

_PRIVATE_SUFFIXES = (".localhost", ".internal", ".svc", ".cluster.local")
_PROXY_HEADERS = frozenset(
    (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-real-ip", b"via")
)


class Permission(IntEnum):
    """What a request may do. Each permission includes the lower ones."""

    NONE = 0
    READ = 1
    WRITE = 2


class AccessControl:
    """Decides the permission of each request from its headers. A write always requires a key."""

    def __init__(self, config: ServerConfig) -> None:
        self._keys = [(key.encode(), Permission.READ) for key in config.read_keys]
        self._keys += [(key.encode(), Permission.WRITE) for key in config.write_keys]
        self._key_file = config.generated_key_file
        self._allow_anonymous = config.allow_anonymous
        self._allow_local_reads = config.is_loopback and self._key_file is not None
        self._allowed_hosts = frozenset(host.lower() for host in config.allowed_hosts)
        self._cors_origins = frozenset(origin.encode() for origin in config.cors_origins)

    def get_permission(self, headers: Headers) -> Permission:
        """Return `READ` or `WRITE`, or raise `HttpError` for a request that may do neither."""
        key = _get_request_key(headers)
        if key and (permission := self._get_key_permission(key)):
            return permission
        # A generated key changes at each start, so a stale one counts as no key.
        if key and not self._key_file:
            raise self._make_unauthorized_error("the API key is not valid for this server")
        if not self._allow_anonymous:
            if not self._allow_local_reads:
                raise self._make_unauthorized_error("this server requires an API key")
            if not _PROXY_HEADERS.isdisjoint(headers):
                raise self._make_unauthorized_error(
                    "a request through a proxy requires an API key, unless the server runs with "
                    "`nearkin serve --allow-anonymous`"
                )
        self._validate_origin(headers)
        return Permission.READ

    def require_write_permission(self, headers: Headers) -> None:
        """Raise `HttpError` unless the request has a read-write key."""
        key = _get_request_key(headers)
        permission = self._get_key_permission(key)
        if permission is Permission.READ:
            raise HttpError(403, "forbidden", "the API key is read-only; a write requires a read-write key")
        if permission is Permission.NONE:
            reason = "the API key is not valid for this server" if key else "the request has no API key"
            raise self._make_unauthorized_error(f"a write requires a read-write key, and {reason}")

    def _get_key_permission(self, request_key: bytes) -> Permission:
        granted = Permission.NONE
        for key, permission in self._keys:
            if hmac.compare_digest(key, request_key):
                granted = permission
        return granted

    def _validate_origin(self, headers: Headers) -> None:
        """Reject a request without a key that a browser may have sent for another site's page."""
        host = headers.get(b"host", b"localhost")
        if not _is_trusted_host(host, self._allowed_hosts):
            raise HttpError(
                403,
                "forbidden",
                f"the Host {host.decode('latin-1')!r:.100} requires an API key, to prevent DNS rebinding; "
                "send one, or allow the name with `nearkin serve --allow-host NAME`",
            )
        origin = headers.get(b"origin")
        if origin in self._cors_origins:
            return
        is_cross_origin = origin and origin.partition(b"://")[2] != host
        is_cross_site = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        if is_cross_origin or (is_cross_site and headers.get(b"sec-fetch-dest") != b"document"):
            raise HttpError(
                403,
                "forbidden",
                "a page of another origin cannot use this server; "
                "allow its origin with `nearkin serve --cors-origin ORIGIN`",
            )

    def _make_unauthorized_error(self, reason: str) -> HttpError:
        location = "the keys are those of NEARKIN_API_KEY or NEARKIN_READ_ONLY_KEY when the server started"
        if self._key_file:
            location = f"the key is in {self._key_file} on the server's machine"
        message = f"{reason}; send `Authorization: Bearer KEY` or `api-key: KEY`; {location}"
        return HttpError(401, "unauthorised", message, {"WWW-Authenticate": "Bearer"})


def _get_request_key(headers: Headers) -> bytes:
    key = headers.get(b"api-key")
    if key:
        return key
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return token.strip()
    return b""


@lru_cache(maxsize=64)
def _is_trusted_host(host: bytes, allowed_hosts: frozenset[str]) -> bool:
    """Return whether `host` is an IP address, an allowed name, or a name that public DNS cannot hold."""
    name = host.decode("latin-1").lower()
    name = name[1:].partition("]")[0] if name.startswith("[") else name.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_SUFFIXES) or name in allowed_hosts
    return True
