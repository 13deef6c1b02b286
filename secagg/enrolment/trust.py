"""From bulletins to the files by which a party follows one plan.

Trust runs from the party's own root to a plan that it signed, and on to the roots that this names.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from secagg.crypto.signing import SigningKey, VerifyingKey, fingerprint
from secagg.enrolment import tls
from secagg.enrolment.jobs import named_by
from secagg.enrolment.public_files import Bulletin
from secagg.errors import ConfigError
from secagg.identity.revocation import RevocationList
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE, Plan, plan_digest
from secagg.storage import party_folder as files
from secagg.storage.disk import write_private


def held_plan(folder: Path) -> bytes:
    """Return the text of the plan that the folder follows, which is empty before the first."""
    return files.read_file(folder / files.PLAN) if (folder / files.PLAN).exists() else b""


@dataclass
class Trust:
    """A plan, and all that a party needs to follow it. Nothing is stored until `write`."""

    folder: Path
    name: str
    key: SigningKey
    text: bytes
    plan: Plan
    is_held: bool
    roots: dict[str, bytes]
    lists: dict[str, bytes]
    signatures: dict[str, bytes]
    nodes: dict[str, bytes]  # the keys of those who may connect to this party
    relays: dict[str, bytes]  # their certificates
    certificates: dict[str, bytes]  # by file
    token: str | None = None

    @classmethod
    def gather(cls, folder: Path, text: bytes, bulletins: Mapping[str, Bulletin]) -> Self:
        """Add the bulletins to what the folder has. Raises unless everyone has signed the plan."""
        name, key = files.read_party_key(folder)
        own = files.OwnRoot.read(folder / files.OWN_ROOT)
        plan, is_held = files.parse_plan(folder / files.PLAN, text), text == held_plan(folder)
        if plan.roots.get(own.organisation) != fingerprint(own.root):
            raise ConfigError(f"the plan does not name {own.organisation} with this folder's root")
        if plan.organisation_of(name) != own.organisation:
            raise ConfigError(f"the plan that {own.organisation} signed does not name {name}")
        roots, lists = (
            files.ByName.find(folder / file) for file in (files.ROOTS, files.REVOCATIONS)
        )
        signatures, nodes, relays = (
            files.ByName.find(folder / file) if is_held else {}
            for file in (files.SIGNATURES, files.NODES, files.RELAYS)
        )
        self = cls(
            folder, name, key, text, plan, is_held, roots, lists, signatures, nodes, relays, {}
        )
        for bulletin in named_by(plan, bulletins).values():
            self._take(bulletin, is_own=bulletin.name == own.organisation)
        if missing := [each for each in plan.organisations if each not in signatures]:
            raise ConfigError(
                f"the plan still needs the signature of {', '.join(missing)}: accept the bulletin "
                "that `secagg plan sign` writes there, along with the others"
            )
        return self

    def require_token(self) -> str:
        if self.token is None:
            raise ConfigError(
                f"{self.plan.organisation_of(self.name)}'s bulletin has no token for the key in "
                f"{self.folder}: it was revoked, or its request was never enrolled"
            )
        return self.token

    def party(self) -> Party:
        """Return the party that the folder would give once this was written."""
        names = self.plan.organisations
        return Party(
            self.name,
            self.key,
            self.require_token(),
            self.plan,
            plan_digest(self.text),
            {each: VerifyingKey(self.roots[each]) for each in names},
            {each: RevocationList.trusted(self.lists[each]) for each in names},
            files.read_policy(self.folder),
        )

    def write(self) -> None:
        names = self.plan.organisations
        tables = {
            files.ROOTS: {each: self.roots[each] for each in names},
            files.REVOCATIONS: {each: self.lists[each] for each in names},
            files.SIGNATURES: self.signatures,
        }
        if self.name in (COORDINATOR, *self.plan.relays):
            tables[files.NODES] = self.nodes
        if self.name in self.plan.sites and self.plan.relays:
            tables[files.RELAYS] = self.relays
        else:
            (self.folder / files.RELAYS).unlink(missing_ok=True)  # an earlier plan's
        contents = {file: files.ByName(entries=each).text() for file, each in tables.items()}
        contents |= self.certificates
        # A party with an issuer gets better tokens than the bulletin's.
        if self.token and not (self.is_held and files.read_policy(self.folder).attestation):
            contents[files.TOKEN] = self.token.encode()
        # The plan goes last, so that doing this again repairs whatever a crash left.
        for file, data in {**contents, files.PLAN: self.text}.items():
            path = self.folder / file
            if not path.exists() or files.read_file(path) != data:
                write_private(path, data)

    def _take(self, bulletin: Bulletin, *, is_own: bool) -> None:
        plan, organisation, newest = self.plan, bulletin.name, bulletin.revocation_list
        # One that no longer signs this plan can still revoke its members in it.
        if signed := bulletin.signed(self.text):
            self.signatures[organisation] = signed.signature
        if self.roots.get(organisation) == bulletin.key and organisation in self.lists:
            held = RevocationList.trusted(self.lists[organisation])
            if held.version > newest.version and self.is_held:
                return
            newest = max(newest, held, key=lambda each: each.version)
        self.roots[organisation], self.lists[organisation] = bulletin.key, newest.signed
        # An organisation speaks only for the names that the plan puts under it.
        members = {
            name: listing.request
            for name, listing in bulletin.members.items()
            if plan.organisation_of(name) == organisation
            and not newest.revokes(listing.request.key)
        }
        callers = {*plan.sites, *(plan.relays if self.name == COORDINATOR else ())}
        self.nodes = self._of_others(self.nodes, organisation) | {
            name: request.link for name, request in members.items() if name in callers
        }
        self.relays = self._of_others(self.relays, organisation) | {
            name: request.certificate for name, request in members.items() if name in plan.relays
        }
        peer = REFEREE if self.name == COORDINATOR else COORDINATOR
        if plan.organisation_of(peer) == organisation:  # it is empty while that peer is revoked
            self.certificates[tls.PEER] = members[peer].link if peer in members else b""
        if is_own:
            self.certificates[tls.ISSUER_CERTIFICATE] = bulletin.issuer_certificate
            if signed and self.name in members and members[self.name].key == self.key.public.raw:
                self.token = signed.tokens.get(self.name)

    def _of_others(self, table: dict[str, bytes], organisation: str) -> dict[str, bytes]:
        return {
            name: entry
            for name, entry in table.items()
            if self.plan.organisation_of(name) not in (organisation, None)
        }
