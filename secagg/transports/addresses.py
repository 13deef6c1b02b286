"""Network addresses, as users type them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from secagg.errors import ConfigError

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)


def host_and_port(option: str, address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if not found or int(found[3]) > 65535:
        raise ConfigError(f"{option} {address}: expected HOST:PORT")
    return found[1] or found[2], int(found[3])


@contextmanager
def binding(option: str, address: str) -> Iterator[tuple[str, int]]:
    """Give the host and the port to a block that listens there, and name the cause if it cannot."""
    try:
        yield host_and_port(option, address)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise ConfigError(f"{option}: cannot listen on {address}: {cause}") from None
