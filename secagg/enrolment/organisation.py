"""An organisation's folder: its root key, and the bulletin in which it vouches for its members."""

import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from secagg.crypto.signing import VerifyingKey
from secagg.enrolment import tls
from secagg.enrolment.planning import DAY, TOKEN_DAYS, plan_text, require_name
from secagg.enrolment.public_files import (
    MAX_CANCELLED,
    MAX_DAYS,
    MAX_PLANS,
    Bulletin,
    Listing,
    Proposal,
    Request,
    SignedPlan,
)
from secagg.errors import ConfigError
from secagg.identity.evidence import Evidence
from secagg.identity.issuer import Applicant
from secagg.identity.revocation import MAX_REVOKED, RevocationList
from secagg.identity.tokens import Subject
from secagg.protocol.plan import COORDINATOR, MAX_WEIGHT, MIN_WEIGHT, PLAN_LABEL, Plan, plan_digest
from secagg.storage.disk import folder_lock, write_private, write_public
from secagg.storage.party_folder import KEY, ROOT_KEY, KeyFile, parse_plan, read_file

BULLETIN = "bulletin.json"
_PLANS = "plans"
_Entry = TypeVar("_Entry", SignedPlan, Proposal)


def found_organisation(folder: Path, name: str) -> None:
    """Make the organisation's root, unless the folder has one."""
    require_name("--name", name)
    if (folder / KEY).exists():
        raise ConfigError(f"{folder} is a party's folder: keep the root in one of its own")
    if (folder / BULLETIN).exists() and not (folder / ROOT_KEY).exists():
        raise ConfigError(f"{folder / ROOT_KEY} is missing: put it back, or use a new folder")
    root = KeyFile.settle(folder / ROOT_KEY, name)
    if not (folder / BULLETIN).exists():
        first = RevocationList.issue(root, name, 1, time.time() + TOKEN_DAYS * DAY, [])
        Bulletin(
            name=name,
            key=root.public.raw,
            days=TOKEN_DAYS,
            members={},
            revocations=first.signed,
            issuer_certificate=tls.own_certificate(folder, tls.ISSUER),
        ).write_signed(root, folder / BULLETIN)


@contextmanager
def open_organisation(folder: Path) -> Iterator["Organisation"]:
    if (folder / KEY).exists():
        raise ConfigError(f"{folder} is a party's folder: give the one that holds its root")
    if not (folder / ROOT_KEY).exists():
        raise ConfigError(f"{folder} holds no root: make one with `secagg org init`")
    # Two changes at once would give two lists one version, and one would lose its revocation.
    with folder_lock(folder):
        yield Organisation(folder)


class Organisation:
    """Each change makes a new bulletin, with fresh tokens and the next version of the list."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.name, self.root = KeyFile.load(folder / ROOT_KEY)
        self.bulletin = Bulletin.read_signed(folder / BULLETIN)
        if self.bulletin.key != self.root.public.raw:
            raise ConfigError(f"{folder / BULLETIN} belongs to another root than {ROOT_KEY}")

    @property
    def plans(self) -> list[Plan]:
        """The plans that it stands by, and for which it renews tokens. The oldest is first."""
        return [parse_plan(self._folder, each.plan) for each in self.bulletin.signed_plans]

    @property
    def plan(self) -> Plan | None:
        return parse_plan(self._folder, self.bulletin.plan) if self.bulletin.plan else None

    def plans_ever_signed(self) -> list[Plan]:
        paths = sorted((self._folder / _PLANS).glob("*.json"))
        return [parse_plan(path, read_file(path)) for path in paths]

    def enrol(self, request: Request, weight: float | None = None) -> None:
        if request.root != self.bulletin.fingerprint:
            raise ConfigError(f"{request.name} asks another root than {self.name}'s to enrol it")
        if request.fingerprint in self.bulletin.revocation_list.keys:
            raise ConfigError(f"that key of {request.name} was revoked: make keys in a new folder")
        earlier = self.bulletin.members.get(request.name)
        if earlier and earlier.request.key != request.key:
            raise ConfigError(f"{request.name} is enrolled with another key: revoke that one first")
        if earlier and earlier.request.role != request.role:
            raise ConfigError(
                f"{request.name} is enrolled as a {earlier.request.role}: give the {request.role} "
                "a name and a folder of its own"
            )
        if weight is not None and not MIN_WEIGHT <= weight <= MAX_WEIGHT:
            raise ConfigError("--weight: must be a positive number")
        listing = Listing(request=request, weight=weight or (earlier.weight if earlier else None))
        self._publish(members={**self.bulletin.members, request.name: listing})

    def require_can_sign(self, plan: Plan) -> None:
        if self.bulletin.has_cancelled(plan_text(plan)):
            raise ConfigError(f"{self.name} has cancelled this plan: propose a new one")
        if plan.roots.get(self.name) != self.bulletin.fingerprint:
            raise ConfigError(f"the plan does not name {self.name} with the root in {self._folder}")
        if sorted(plan.roots) != plan.organisations:
            raise ConfigError("the plan does not give one root for each of its organisations")
        for name in (COORDINATOR, *plan.members):
            subject, listing = plan.subject(name), self.bulletin.members.get(name)
            role = listing.request.role if listing else None
            if subject.organisation == self.name and role != subject.role:
                raise ConfigError(
                    f"the plan lists {name} under {self.name}, which has not enrolled it "
                    f"as a {subject.role}"
                )

    def sign(self, plan: Plan, live: Container[bytes] = ()) -> None:
        """Sign the plan's one canonical text, however the copy that was sent here was saved.

        To make room, it drops its oldest signature on a plan whose text is not `live`.
        """
        self.require_can_sign(plan)
        text = plan_text(plan)
        # Tokens go by a plan's id, so an edited plan takes the place of its original.
        others = [
            signed
            for signed, each in zip(self.bulletin.signed_plans, self.plans, strict=True)
            if each.federation != plan.federation
        ]
        kept = self._with_room(others, live)
        write_private(self._folder / _PLANS / f"{plan.federation}.json", text)
        signed = SignedPlan(plan=text, signature=self.root.sign(PLAN_LABEL, text))
        self._publish(plans=[*kept, signed])

    def propose(self, plan: Plan, name: str, live: Container[bytes] = ()) -> None:
        proposal = Proposal(name=name, plan=plan_text(plan), made=int(time.time()))
        self._publish(proposals=[*self._with_room(self.bulletin.proposals, live), proposal])

    def cancel(self, text: bytes) -> None:
        """Take back a signature, or refuse to give one, for good."""
        self._publish(
            plans=[each for each in self.bulletin.signed_plans if each.plan != text],
            cancelled=[*self.bulletin.cancelled, plan_digest(text)][-MAX_CANCELLED:],
        )

    def renew(self, days: float | None = None) -> None:
        if days is not None and not 0 < days <= MAX_DAYS:
            raise ConfigError(f"--days: must be above 0 and at most {MAX_DAYS}")
        self._publish(days=days or self.bulletin.days)

    def keep_fresh(self) -> None:
        if self.bulletin.revocation_list.expires < time.time() + self.bulletin.days * DAY / 2:
            self.renew()

    def catch_up(self, copy: Bulletin | None) -> None:
        """Merge a bulletin of its own that it has lost track of, as after a restore.

        Whatever either of the two revokes or cancels stays so.
        """
        own = self.bulletin
        if not copy or copy.key != own.key or copy.signed_text == own.signed_text:
            return
        if copy.version < own.version and own.keeps_revoked(copy):
            return
        revoked = own.revocation_list.keys | copy.revocation_list.keys
        cancelled = list(dict.fromkeys(copy.cancelled + own.cancelled))[-MAX_CANCELLED:]
        self.bulletin = later = max(copy, own, key=lambda each: each.version)
        self._publish(
            *revoked,
            plans=[each for each in later.signed_plans if plan_digest(each.plan) not in cancelled],
            members={
                name: listing
                for name, listing in later.members.items()
                if listing.request.fingerprint not in revoked
            },
            cancelled=cancelled,
        )

    def revoke(self, name: str) -> None:
        members = dict(self.bulletin.members)
        if name not in members:
            known = ", ".join(members) or "none"
            raise ConfigError(f"{self.name} has no member {name!r}; its members are {known}")
        if len(self.bulletin.revocation_list.keys) >= MAX_REVOKED:
            raise ConfigError(f"a root can revoke {MAX_REVOKED} keys: make a new root and plan")
        self._publish(members.pop(name).request.fingerprint, members=members)

    def export(self, folder: Path) -> Path:
        path = folder / f"{self.name}.bulletin.json"
        write_public(path, self.bulletin.signed_text)
        return path

    def _with_room(self, entries: list[_Entry], live: Container[bytes]) -> list[_Entry]:
        if len(entries) < MAX_PLANS:
            return entries
        if (oldest := next((each for each in entries if each.plan not in live), None)) is None:
            raise ConfigError(f"{self.name} has {len(entries)} open jobs: wait, or cancel one")
        return [each for each in entries if each is not oldest]

    def _publish(
        self, *revoked: str, plans: list[SignedPlan] | None = None, **changes: object
    ) -> None:
        last, now = self.bulletin.revocation_list, time.time()
        kept = self.bulletin.signed_plans if plans is None else plans
        bulletin = self.bulletin.model_copy(update=changes)
        keys, lifetime = sorted(last.keys.union(revoked)), bulletin.days * DAY
        newer = RevocationList.issue(self.root, self.name, last.version + 1, now + lifetime, keys)
        *earlier, latest = [
            each.model_copy(update={"tokens": self._tokens(each.plan, bulletin, now)})
            for each in kept
        ] or [SignedPlan(plan=b"", signature=b"")]
        members = {
            name: listing.model_copy(update={"token": latest.tokens.get(name)})
            for name, listing in bulletin.members.items()
        }
        fresh = {
            "format": 2 if earlier or bulletin.proposals or bulletin.cancelled else 1,
            "members": members,
            "revocations": newer.signed,
            "plan": latest.plan,
            "plan_signature": latest.signature,
            "earlier": earlier,
        }
        bulletin.model_copy(update=fresh).write_signed(self.root, self._folder / BULLETIN)
        self.bulletin = Bulletin.read_signed(self._folder / BULLETIN)

    def _tokens(self, text: bytes, bulletin: Bulletin, now: float) -> dict[str, str]:
        plan, tokens = parse_plan(self._folder, text), {}
        for name, listing in bulletin.members.items():
            request = listing.request
            if plan.names(subject := Subject(self.name, request.role, name)):
                applicant = Applicant(subject, VerifyingKey(request.key), plan.audience)
                evidence = Evidence("software", request.measurement)
                tokens[name] = applicant.token(self.root, evidence, now, bulletin.days * DAY)
        return tokens
