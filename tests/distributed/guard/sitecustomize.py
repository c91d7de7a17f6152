"""Records each host that this Python process contacts, and blocks the call unless the host is loopback."""

import os
import sys

LOOPBACK = ("127.0.0.1", "::1", "localhost")


def record_contact(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "open" and str(arguments[0]).endswith("ray_bootstrap_config.yaml") and arguments[1] == "r":
        # The head has reached the point where it would query cloud metadata services.
        host = "(cloud check)"
    else:
        return
    with open(os.environ["CONTACTS_FILE"], "a") as file:  # noqa: PTH123
        print(host, file=file)
    if event != "open" and host not in LOOPBACK:
        raise PermissionError(f"tests must not contact {host}")


sys.addaudithook(record_contact)
