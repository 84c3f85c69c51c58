"""Validation of the `--ray` address."""

import re
import socket

from yeasayer.core.errors import InputError, ResourceError

LOCAL_ADDRESS = "local"
AUTO_ADDRESS = "auto"
_ADDRESS_PATTERN = re.compile(r"(?:ray://)?(?P<host>[\w.-]+|\[[0-9A-Fa-f:]+\]):(?P<port>\d{1,5})")
_CONNECT_TIMEOUT_SECONDS = 5


def parse_ray_address(address: str) -> tuple[str, int] | None:
    """Parse `address` into (host, port), or return None for "local" and "auto"."""
    if address in (LOCAL_ADDRESS, AUTO_ADDRESS):
        return None
    match = _ADDRESS_PATTERN.fullmatch(str(address))
    if match is None or int(match["port"]) > 65_535:
        # The message omits the value, because a URL may contain a password.
        raise InputError(
            "--ray must be 'local' (start a cluster on this machine), 'auto' (join this machine's "
            "cluster), the head node's HOST:PORT as `ray start` prints it, or ray://HOST:PORT."
        )
    return match["host"].strip("[]"), int(match["port"])


def check_reachable(address: str) -> None:
    """Raise ResourceError if a TCP connection fails. Ray itself would retry for minutes."""
    if (endpoint := parse_ray_address(address)) is None:
        return
    try:
        socket.create_connection(endpoint, _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ResourceError(
            f"Cannot connect to --ray {address!r}: {error}. Use the address that "
            "`ray start --head` printed, or --ray 'local'."
        ) from error
