"""Which node keys the coordinator admits, and which of them it has seen in two places at once."""

import logging
import math
import threading
import time
from pathlib import Path

from secagg.services.control import Connection
from secagg.storage.party_folder import NODES, ByName

_log = logging.getLogger("flwr.secagg")


class Admission:
    """The node keys that the coordinator lets in."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NODES
        self._lock = threading.Lock()
        self._version: tuple[int, int] | None = None
        self._keys: dict[str, bytes] = {}
        self._contested: dict[bytes, float] = {}
        self._doubled: dict[bytes, float] = {}

    @property
    def keys(self) -> dict[str, bytes]:
        """By site. Read anew whenever `secagg accept` has replaced the file."""
        with self._lock:
            found = self._path.stat()
            if (version := (found.st_ino, found.st_mtime_ns)) != self._version:
                self._keys, self._version = ByName.read(self._path).entries, version
            return self._keys

    def connecting(self, key: bytes, contested: bool) -> None:
        """Someone has proved that it holds `key`, perhaps while another still counts as alive."""
        self._contested[key] = time.time() if contested else math.inf

    def heard(self, key: bytes, asked_at: float) -> None:
        """A restart contests a key too, but then the earlier connection is never heard again."""
        if asked_at > self._contested.get(key, math.inf):
            if key not in self._doubled:
                sites = " and ".join(site for site, own in self.keys.items() if own == key)
                _log.warning("secagg: the key of %s is in use on two connections", sites)
            self._doubled[key] = self._contested.pop(key)

    def connections(self, connected: set[bytes]) -> dict[str, Connection]:
        return {
            site: Connection(connected=key in connected, second_at=self._doubled.get(key))
            for site, key in self.keys.items()
        }
