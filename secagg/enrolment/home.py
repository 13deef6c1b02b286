"""An organisation's folders on one machine, side by side: its root, and each party that it runs."""

from dataclasses import dataclass
from pathlib import Path

from secagg.enrolment.bulletin_folder import BulletinFolder
from secagg.enrolment.joining import make_party
from secagg.enrolment.organisation import found_organisation, open_organisation
from secagg.enrolment.public_files import Bulletin
from secagg.errors import ConfigError
from secagg.identity.tokens import Role
from secagg.protocol.plan import COORDINATOR, REFEREE, RELAY
from secagg.storage import party_folder as files

ROOT = "root"
SITE = "site"
RESULTS = "results"


@dataclass(frozen=True)
class Home:
    """The folder that holds `root`, `site`, `coordinator`, `referee` and `relay`, or some."""

    path: Path

    @property
    def root(self) -> Path:
        return self.path / ROOT

    @property
    def has_root(self) -> bool:
        return (self.root / files.ROOT_KEY).exists()

    @property
    def parties(self) -> list[Path]:
        folders = (self.path / role for role in (COORDINATOR, SITE, REFEREE, RELAY))
        return [folder for folder in folders if (folder / files.OWN_ROOT).exists()]

    def holds_root_of(self, party: Path) -> bool:
        if not self.has_root:
            return False
        own = files.OwnRoot.read(party / files.OWN_ROOT)
        return files.KeyFile.load(self.root / files.ROOT_KEY)[1].public.raw == own.root

    def require_root(self, otherwise: str) -> Path:
        if not self.has_root:
            raise ConfigError(f"there is no root in {self.root}: {otherwise}")
        return self.root

    def require_own_bulletin(self, party: Path) -> None:
        own = files.OwnRoot.read(party / files.OWN_ROOT).organisation
        if BulletinFolder(party).get(own) is None:
            raise ConfigError(f"--org: {own}'s root is not in {self.root}, so give its bulletin")

    def enrol(self, role: Role, name: str | None, weight: float | None = None) -> None:
        """Make whichever is missing of the root, the party's keys and the root's word for them."""
        if not self.has_root:
            if name is None:
                raise ConfigError("--name: give your organisation's name, such as north")
            found_organisation(self.root, name)
        with open_organisation(self.root) as organisation:
            member = _member(role, name or organisation.name, organisation.name)
            request, _ = make_party(self.path / role, role, member, organisation.bulletin)
            listed = organisation.bulletin.members.get(request.name)
            if not listed or listed.request != request or weight not in (None, listed.weight):
                organisation.catch_up(BulletinFolder(self.path / role).get(organisation.name))
                organisation.enrol(request, weight)
            BulletinFolder(self.path / role).keep(organisation.bulletin)

    def enrol_from_afar(self, role: Role, name: str, organisation: Bulletin) -> Path | None:
        """For a root that is kept elsewhere. Returns the request, if it has yet to enrol that."""
        folder = self.path / role
        request, key = make_party(
            folder, role, _member(role, name, organisation.name), organisation
        )
        listed = organisation.members.get(request.name)
        if listed and listed.request.key == request.key:
            BulletinFolder(folder).keep(organisation)
            return None
        request.write_signed(key, path := self.path / f"{request.name}.request.json")
        return path


def _member(role: Role, name: str, organisation: str) -> str:
    """Return the party's name. The organisation's own is for its site."""
    if role == RELAY and name == organisation:
        return f"{organisation}-{RELAY}"
    return name if role in (SITE, RELAY) else role
