"""How a party goes from one plan to the next, without breaking the run that is under way.

A member moves on when the coordinator opens a run under a plan that everyone has signed. So the
coordinator chooses the order of those plans, and nothing else.
"""

from collections.abc import Mapping
from pathlib import Path

from secagg.enrolment.bulletin_folder import BULLETINS, BulletinFolder
from secagg.enrolment.jobs import jobs_in, named_by
from secagg.enrolment.public_files import Bulletin
from secagg.enrolment.trust import Trust, held_plan
from secagg.errors import ConfigError, Declined, PeerError, VerificationError, logger
from secagg.protocol.messages import Hello
from secagg.protocol.plan import COORDINATOR, plan_digest
from secagg.protocol.revocations import Revocations
from secagg.protocol.session import SESSION, Session, join
from secagg.protocol.steps import Step
from secagg.protocol.wire import MAX_SITES, Packet
from secagg.storage import party_folder as files
from secagg.storage.disk import DiskStore, folder_lock

NEXT_PLAN = "next-plan.json"
_CLOSED = "closed-plans.json"
FOLLOWED = "was followed by another"


class _Closed(files.JsonFile):
    """The plans under which the party takes part no more, by digest, each with the reason."""

    plans: dict[str, str] = {}

    @classmethod
    def find(cls, folder: Path) -> dict[str, str]:
        return cls.read(folder / _CLOSED).plans if (folder / _CLOSED).exists() else {}


def why_closed(folder: Path, digest: bytes) -> str | None:
    return _Closed.find(folder).get(digest.hex())


def require_open(folder: Path, digest: bytes) -> None:
    if reason := why_closed(folder, digest):
        raise Declined(f"its plan {reason}")


def note_cancelled(folder: Path, bulletins: Mapping[str, Bulletin]) -> None:
    """Remember each cancellation, so that an older bulletin cannot undo it. Hold the lock."""
    own = bulletins.get(files.OwnRoot.read(folder / files.OWN_ROOT).organisation)
    signed = [each.plan for each in own.signed_plans] if own else []
    known = _Closed.find(folder)
    closed = dict(known)
    for text in filter(None, (held_plan(folder), next_plan(folder), *signed)):
        for name, bulletin in named_by(files.parse_plan(folder, text), bulletins).items():
            if bulletin.has_cancelled(text):
                closed[plan_digest(text).hex()] = f"was cancelled by {name}"
    if closed != known:
        _Closed(plans=closed).write(folder / _CLOSED)
    if closed.get(plan_digest(next_plan(folder)).hex(), FOLLOWED) != FOLLOWED:
        (folder / NEXT_PLAN).unlink()


def renew_held(folder: Path) -> None:
    """Apply the renewals, revocations and cancellations in the folder's copies of bulletins."""
    with folder_lock(folder):
        bulletins = BulletinFolder(folder).all()
        note_cancelled(folder, bulletins)
        if held := held_plan(folder):
            Trust.gather(folder, held, bulletins).write()


def has_open_session(folder: Path) -> bool:
    session = Session.find(DiskStore(folder / files.STATE), SESSION)
    return bool(session and session.sealing_key and session.plan == plan_digest(held_plan(folder)))


def move_to(trust: Trust) -> None:
    """Make a plan the one that the folder follows. Hold the lock."""
    folder, known = trust.folder, _Closed.find(trust.folder)
    trust.require_token()
    closed, left = dict(known), plan_digest(held_plan(folder))
    session = Session.find(DiskStore(folder / files.STATE), SESSION)
    if not trust.is_held and session and session.plan == left:
        closed.setdefault(left.hex(), FOLLOWED)
    if closed.get(taken := plan_digest(trust.text).hex()) == FOLLOWED:  # only `accept` goes back
        del closed[taken]
    if closed != known:
        _Closed(plans=closed).write(folder / _CLOSED)
    trust.write()
    if next_plan(folder) == trust.text:
        (folder / NEXT_PLAN).unlink()


def take(folder: Path, text: bytes) -> None:
    """Follow a plan that the folder's copies of the bulletins show everyone to have signed."""
    with folder_lock(folder):
        move_to(_gathered(folder, text))


def take_next(folder: Path) -> None:
    """Follow the plan that `accept` put by, if there is one."""
    if text := next_plan(folder):
        take(folder, text)


def in_line(folder: Path) -> list[bytes]:
    """Return the other plans to which a hello could move the party, if everyone has signed."""
    texts = {next_plan(folder), *(job.text for job in jobs_in(BulletinFolder(folder).all()))}
    return sorted(texts - {b"", held_plan(folder)})


def plan_opened_by(folder: Path, packet: Packet) -> bytes | None:
    """Return the digest of the plan that a hello claims, if that is not the folder's own."""
    if packet.step != Step.HELLO or not (folder / BULLETINS).exists():
        return None
    try:
        claimed = Hello.peek(packet.signed(Hello, MAX_SITES), MAX_SITES).plan
    except VerificationError:
        return None  # the protocol refuses it, and says why
    return None if claimed == plan_digest(held_plan(folder)) else claimed


def follow_hello(folder: Path, packet: Packet) -> bool:
    """Move on to the plan of a genuine hello, if it is in line. Returns whether it did."""
    if (wanted := plan_opened_by(folder, packet)) is None:
        return False
    with folder_lock(folder):
        text = next((each for each in in_line(folder) if plan_digest(each) == wanted), None)
        if text is None:
            return False
        try:
            trust = _gathered(folder, text)
            party, store = trust.party(), DiskStore(folder / files.STATE)
            with store.lock():  # or a forged or replayed hello could end the run under way
                hello = packet.signed(Hello, party.site_count)
                join(party, Session.find(store, SESSION), hello, Revocations(party, store))
        except (ConfigError, VerificationError) as error:
            raise PeerError(COORDINATOR, f"opened a run under another plan, but {error}") from None
        move_to(trust)
    logger.info("secagg: %s now follows plan %s", trust.name, trust.plan.federation)
    return True


def _gathered(folder: Path, text: bytes) -> Trust:
    bulletins = BulletinFolder(folder).all()
    note_cancelled(folder, bulletins)
    if reason := why_closed(folder, plan_digest(text)):
        raise ConfigError(f"that plan {reason}")
    return Trust.gather(folder, text, bulletins)


def next_plan(folder: Path) -> bytes:
    return files.read_file(folder / NEXT_PLAN) if (folder / NEXT_PLAN).exists() else b""
