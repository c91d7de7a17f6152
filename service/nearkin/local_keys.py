"""The API key that a server generates when none is configured, and its lookup by local clients.

The key file is named after the listening address, only its owner can read it, and the server holds a lock on
it. A client looks it up by the peer address of an open connection, so it sends the key to no other server:
not to one that has taken over the port, nor to one that the same host name also resolves to.
"""

import fcntl
import ipaddress
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nearkin.errors import UnavailableError

type _Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@contextmanager
def generate_key_file(listener: socket.socket) -> Iterator[tuple[str, Path]]:
    """Yield a new key for the server that owns `listener`, and its file, which is removed on exit."""
    host, port = listener.getsockname()[:2]
    path = _create_key_directory() / _format_file_name(_parse_address(host), port)
    key = secrets.token_hex(24)
    # The temporary file has mode 0600, and the rename replaces the file of a server that was killed.
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(key, file=file, flush=True)
        Path(file.name).replace(path)
        try:
            yield key, path
        finally:
            path.unlink(missing_ok=True)


def read_local_key(connection: socket.socket) -> str | None:
    """Return the generated key of this user's running server at the other end of `connection`, or None."""
    try:
        host, port = connection.getpeername()[:2]
        peer, local = _parse_address(host), _parse_address(connection.getsockname()[0])
    except OSError:  # The server has closed the connection, which the caller's request will report.
        return None
    if not (peer.is_loopback or peer == local):
        return None
    # A server on "::" accepts both address families.
    wildcards = ["0.0.0.0", "::"] if peer.version == 4 else ["::"]
    for directory in filter(_is_private, _list_key_directories()):
        for address in (peer, *map(_parse_address, wildcards)):
            with suppress(OSError):
                if key := _read_if_locked(directory / _format_file_name(address, port)):
                    return key
    return None


def _read_if_locked(path: Path) -> str | None:
    with path.open(encoding="ascii") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().strip()
    return None


def _parse_address(host: str) -> _Address:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def _format_file_name(address: _Address, port: int) -> str:
    """Include the machine's name, since several machines may share one home directory."""
    return f"{socket.gethostname()}-{address}-{port}.key"


def _list_key_directories() -> list[Path]:
    """List the candidates in order of preference. A container's user may have no writable home directory."""
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    directories = [
        Path(state_home, "nearkin", "keys"),
        Path(tempfile.gettempdir(), f"nearkin-keys-{os.getuid()}"),
    ]
    return [directory for directory in directories if directory.is_absolute()]


def _create_key_directory() -> Path:
    directories = _list_key_directories()
    for directory in directories:
        with suppress(OSError):
            directory.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(directory) and os.access(directory, os.W_OK):
            return directory
    paths = ", ".join(map(str, directories))
    raise UnavailableError(
        f"no private, writable directory for the generated API key (tried {paths}); "
        "set NEARKIN_API_KEY or XDG_STATE_HOME"
    )


def _is_private(directory: Path) -> bool:
    """Return whether `directory` belongs to this user and is closed to all others."""
    try:
        status = directory.lstat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o077
