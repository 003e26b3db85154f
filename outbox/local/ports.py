"""Picks loopback ports for servers that are about to start."""

import random
import socket

from outbox.errors import ConfigurationError

LOOPBACK = "127.0.0.1"
# These ports lie below MongoDB's own, and below those that outgoing connections draw from, so
# that no connection takes the port of a server that is restarting.
_CANDIDATES = range(15_000, 27_000)
_reservations: list[socket.socket] = []


def free_port(preferred: int | None = None) -> int:
    """Return a port that nothing listens on, and that no other caller gets while we live."""
    candidates = random.SystemRandom().sample(_CANDIDATES, 200)
    for port in [preferred, *candidates] if preferred else candidates:
        if _reserve(port):
            return port
    raise ConfigurationError(f"found no free port on {LOOPBACK}: stop some local servers")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0


def _reserve(port: int) -> bool:
    # Holding the UDP port of the same number is a lock between processes that leaves TCP free.
    reservation = socket.socket(type=socket.SOCK_DGRAM)
    try:
        reservation.bind((LOOPBACK, port))
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        reservation.close()
        return False
    _reservations.append(reservation)
    return True
