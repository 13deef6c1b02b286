"""The board at the coordinator: how it is hosted, who is invited, and what it holds."""

import secrets
import ssl
import time
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import BaseModel

from secagg.crypto.hashing import digest
from secagg.crypto.signing import VerifyingKey
from secagg.enrolment import tls
from secagg.enrolment.bulletin_folder import BulletinFolder
from secagg.enrolment.invitation import SECRET_BYTES, Anchor, Invitation
from secagg.enrolment.jobs import jobs_in
from secagg.enrolment.planning import DAY
from secagg.enrolment.public_files import Bulletin
from secagg.errors import ConfigError, VerificationError
from secagg.services.board.contents import (
    MAX_ANCHOR_BYTES,
    MAX_ORGANISATIONS,
    PASS_LABEL,
    Edition,
    Index,
    Pass,
    Progress,
)
from secagg.storage.disk import folder_lock
from secagg.storage.party_folder import OWN_ROOT, STATE, JsonFile, OwnRoot, read_file
from secagg.transports.addresses import host_and_port
from secagg.validation import as_config_error

HOSTING = "hosting.json"
INVITATION_DAYS = 7
INVITATION_PLACES = 32
SYSTEM = "system"
_INVITATIONS = "invitations.json"
_JOBS = f"{STATE}/jobs.json"


class Hosting(JsonFile):
    """The settings of `secagg host`, kept so that a restart needs none."""

    address: str
    listen: str
    referee: str | None = None
    timeout: float = 600
    certificate: Path | None = None
    key: Path | None = None
    authorities: str | None = None  # PEM, or empty for the system's; with none, a pin is used

    @classmethod
    def find(cls, folder: Path) -> "Hosting | None":
        return cls.read(folder / HOSTING) if (folder / HOSTING).exists() else None

    @classmethod
    def settled(cls, earlier: "Hosting | None", **given: object) -> "Hosting":
        """Return the earlier settings with those that were given, once they are seen to work."""
        settings = dict(earlier or {}) | {
            key: each for key, each in given.items() if each is not None
        }
        if "address" not in settings:
            raise ConfigError("--address: give the HOST:PORT where the others reach this machine")
        with as_config_error():
            self = cls.model_validate(settings)
        for option in ("address", "listen", "referee"):
            if address := getattr(self, option):
                host_and_port(f"--{option}", address)
        if self.certificate:
            tls.serving(self.certificate, self.key or self.certificate)
        elif self.key:
            raise ConfigError("--key: it needs --certificate")
        return self

    def place(self, folder: Path) -> bytes:
        return self.anchor(folder).place(self.address)

    def anchor(self, folder: Path) -> Anchor:
        if self.authorities is None:
            return Anchor(certificates=read_file(folder / tls.CERTIFICATE).decode(), by_name=False)
        return Anchor(certificates=self.authorities, by_name=True)


def serving_context(folder: Path) -> ssl.SSLContext:
    hosting = Hosting.find(folder)
    if hosting and hosting.certificate:
        return tls.serving(hosting.certificate, hosting.key or hosting.certificate)
    return tls.serving(folder / tls.CERTIFICATE, folder / tls.KEY)


def read_authorities(given: str) -> str:
    """Return the certificates in a file and nothing else of it, since anyone may fetch them."""
    if given == SYSTEM:
        return ""
    try:
        certificates = x509.load_pem_x509_certificates(read_file(Path(given)))
    except ValueError:
        raise ConfigError(f"--authority: {given} holds no certificate in PEM") from None
    text = b"".join(each.public_bytes(Encoding.PEM) for each in certificates).decode()
    if len(text) > MAX_ANCHOR_BYTES // 2:
        raise ConfigError(f"--authority: {given} is too large: give only the one root, or {SYSTEM}")
    return text


class JobRecords(JsonFile):
    """The jobs that the coordinator has begun, by key."""

    jobs: dict[str, Progress] = {}

    @classmethod
    def find(cls, folder: Path) -> dict[str, Progress]:
        return cls.read(folder / _JOBS).jobs if (folder / _JOBS).exists() else {}

    @classmethod
    def note(cls, folder: Path, key: str, progress: Progress) -> None:
        if (jobs := cls.find(folder)).get(key) != progress:
            cls(jobs=jobs | {key: progress}).write(folder / _JOBS)


class _Open(BaseModel):
    expires: float
    places: int = INVITATION_PLACES


class _Invitations(JsonFile):
    by_hash: dict[str, _Open] = {}  # of the secret


class HostedBoard:
    """The board itself, in the coordinator's folder."""

    def __init__(self, folder: Path) -> None:
        if (hosting := Hosting.find(folder)) is None:
            raise ConfigError(f"{folder} hosts no federation: run this where `secagg host` ran")
        self._folder, self._bulletins = folder, BulletinFolder(folder)
        self._address, self._place = hosting.address, hosting.place(folder)
        self.anchor = hosting.anchor(folder)

    def index(self) -> Index:
        bulletins, begun = self._bulletins.all(), JobRecords.find(self._folder)
        return Index(
            bulletins={name: Edition.of(each) for name, each in bulletins.items()},
            jobs={job.key: begun[job.key] for job in jobs_in(bulletins) if job.key in begun},
        )

    def fetch(self, name: str) -> Bulletin | None:
        return self._bulletins.get(name)

    def post(self, bulletin: Bulletin, shown: Pass | None = None) -> None:
        """Take a bulletin from this machine, or from a caller who has `shown` a pass."""
        name = bulletin.name
        with folder_lock(self._folder):  # so the pass still holds, and a free name is still free
            if shown and not (shown.organisation == name and self.knows(shown)):
                self._require_invited(shown)
            if (held := self._bulletins.get(name)) is None:
                self._make_room(shown)
            elif held.key != bulletin.key:
                raise ConfigError(
                    f"another root has joined as {name}: choose another name, or ask the "
                    f"coordinator's operator to run `secagg remove {name}`"
                )
            elif bulletin.version > held.version and not bulletin.keeps_revoked(held):
                raise ConfigError(
                    f"it forgets a key that {name} has revoked, so its root was restored from a "
                    "backup: put the coordinator's copy in the root's folder as bulletin.json"
                )
            self._bulletins.keep(bulletin)

    def invite(self) -> Invitation:
        secret, expires = secrets.token_bytes(SECRET_BYTES), time.time() + INVITATION_DAYS * DAY
        with folder_lock(self._folder):
            self._keep(self._open_invitations() | {_hashed(secret): _Open(expires=expires)})
        return Invitation(self._address, self.anchor.pin, secret)

    def remove(self, name: str) -> None:
        """Also ends every invitation, with which the organisation could come straight back."""
        if name == OwnRoot.read(self._folder / OWN_ROOT).organisation:
            raise ConfigError(f"{name} runs the coordinator, and cannot be removed")
        if name not in (bulletins := self._bulletins.all()):
            raise ConfigError(f"nobody has joined as {name!r}, only as {', '.join(bulletins)}")
        begun = JobRecords.find(self._folder)
        for job in jobs_in(bulletins):
            progress = begun.get(job.key)
            if progress and progress.state in ("running", "stopped") and name in job.plan.roots:
                raise ConfigError(f"{name} is in job {job.id}, which has begun: cancel that first")
        with folder_lock(self._folder):
            self._keep({})
            self._bulletins.remove(name)

    def knows(self, shown: Pass) -> bool:
        """Return whether the pass is signed by a root on the board, or by one of its members."""
        if (bulletin := self._bulletins.get(shown.organisation)) is None:
            return False
        if shown.member and shown.member not in bulletin.members:
            return False
        key = bulletin.members[shown.member].request.key if shown.member else bulletin.key
        try:
            VerifyingKey(key).verify(shown.signature, PASS_LABEL, self._place)
        except VerificationError:
            return False
        return True

    def has_invited(self, shown: Pass) -> bool:
        return _hashed(shown.invitation) in self._open_invitations()

    def _require_invited(self, shown: Pass) -> None:
        if not self.has_invited(shown):
            raise ConfigError("without an invitation, an organisation posts only its own bulletin")

    def _make_room(self, shown: Pass | None) -> None:
        if len(self._bulletins.all()) >= MAX_ORGANISATIONS:
            raise ConfigError(f"a board holds at most {MAX_ORGANISATIONS} organisations")
        invitations = self._open_invitations()
        if shown and (used := invitations.get(_hashed(shown.invitation))):
            used.places -= 1
            self._keep(invitations)

    def _open_invitations(self) -> dict[str, _Open]:
        path = self._folder / _INVITATIONS
        stored = _Invitations.read(path).by_hash if path.exists() else {}
        return {
            key: each for key, each in stored.items() if each.places and each.expires > time.time()
        }

    def _keep(self, invitations: dict[str, _Open]) -> None:
        _Invitations(by_hash=invitations).write(self._folder / _INVITATIONS)


def _hashed(secret: bytes) -> str:
    return digest("invitation", secret).hex()
