"""From the socket to a route: the protocol, access control, request bodies and routing."""
