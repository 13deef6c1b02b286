"""The latest bulletin of each organisation that a folder has seen."""

from contextlib import suppress
from pathlib import Path

from secagg.enrolment.public_files import Bulletin
from secagg.errors import ConfigError
from secagg.storage.disk import folder_lock, make_private_folder, write_private

BULLETINS = "bulletins"
_SUFFIX = ".bulletin.json"

_latest: dict[Path, tuple[tuple[int, ...], Bulletin]] = {}  # so each file is verified only once


class BulletinFolder:
    """Copies of bulletins. Being here vouches for none: only a signed plan vouches for a root."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / BULLETINS

    def all(self) -> dict[str, Bulletin]:
        names = sorted(path.name.removesuffix(_SUFFIX) for path in self._path.glob(f"*{_SUFFIX}"))
        return {name: bulletin for name in names if (bulletin := self.get(name))}

    def get(self, name: str) -> Bulletin | None:
        path = self._path / f"{name}{_SUFFIX}"
        with suppress(FileNotFoundError, ConfigError):  # a damaged one is fetched or posted again
            found = path.stat()
            stamp, place = (found.st_ino, found.st_mtime_ns, found.st_size), path.absolute()
            if (read := _latest.get(place)) is None or read[0] != stamp:
                read = _latest[place] = stamp, Bulletin.read_signed(path)
            return read[1]
        return None

    def keep(self, bulletin: Bulletin) -> None:
        """Store a bulletin, unless one as new from the same root is here."""
        make_private_folder(self._path)
        with folder_lock(self._path):
            held = self.get(bulletin.name)
            if held is None or held.key != bulletin.key or held.version < bulletin.version:
                write_private(self._path / f"{bulletin.name}{_SUFFIX}", bulletin.signed_text)

    def remove(self, name: str) -> None:
        (path := self._path / f"{name}{_SUFFIX}").unlink(missing_ok=True)
        _latest.pop(path.absolute(), None)
