"""The server's configuration, which the supervisor completes and passes to each worker."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class ServerConfig:
    """The options of `nearkin serve`, and the values that the supervisor adds at startup."""

    galleries: dict[str, Path]
    """The directory of each gallery given as a PATH, by name. The first is the default gallery."""
    root: Path | None = None
    """A directory whose galleries are also served, and in which clients may create and drop galleries."""
    workers: int = 1
    write_keys: tuple[str, ...] = field(default=(), repr=False)
    read_keys: tuple[str, ...] = field(default=(), repr=False)
    allow_anonymous: bool = False
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    """Origins whose pages may call the server, each as a browser sends it in the Origin header."""
    allowed_models: tuple[str, ...] = ()
    """The models that a request may give a new gallery."""
    access_log: bool = True
    ray: str | None = None
    """The address of the Ray cluster that holds the shards."""
    replicas: int = 2

    verified_fingerprints: tuple[str, ...] = ()
    """Fingerprints of the generations whose checksums the supervisor has verified."""
    generated_key_file: Path | None = None
    """The file that holds the only entry of `write_keys`, if the supervisor generated that key."""
    is_loopback: bool = True
    """Whether the server listens on a loopback address."""


def format_local_url(host: str, port: int) -> str:
    """Return the URL at which a client on this machine reaches a server that listens on `host` and `port`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
