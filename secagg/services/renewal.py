"""How a party keeps its token fresh, if its policy names an issuer."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from secagg.enrolment import tls
from secagg.enrolment.joining import take_credentials
from secagg.enrolment.trust import held_plan
from secagg.errors import ConfigError, SecAggError, VerificationError, logger
from secagg.identity.evidence import Attester, SoftwareAttester
from secagg.identity.issuer import Applicant
from secagg.identity.revocation import RevocationList
from secagg.identity.tokens import date, verify_token
from secagg.identity.tpm_attester import TpmAttester
from secagg.identity.vendor_attester import VendorAttester
from secagg.protocol.policy import Attestation
from secagg.storage.party_folder import POLICY, open_party, read_file
from secagg.transports.addresses import host_and_port
from secagg.transports.rpc.issuer_client import request_token

_GLANCE_SECONDS = 30.0


def renew(folder: Path) -> str:
    return _renewed(folder)[0]


def renew_for_new_plan(folder: Path) -> None:
    """The bulletin's token rests on software evidence, which the new plan may not take."""
    _Renewer(folder).renew_if_due()


@contextmanager
def renewing(folder: Path) -> Iterator[None]:
    """Renews now, halfway through each token's life, and for each new plan."""
    renewer, stop = _Renewer(folder), threading.Event()
    renewer.renew_if_due()

    def keep_renewing() -> None:
        while not stop.wait(_GLANCE_SECONDS):
            renewer.renew_if_due()

    threading.Thread(target=keep_renewing, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


class _Renewer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._token, self._due = "", 0.0

    def renew_if_due(self) -> None:
        """After a failure the token that it has stays, until it expires."""
        if not held_plan(self._folder):
            return
        try:
            party, _ = open_party(self._folder)
            # Accepting a new plan brings another token.
            if party.policy.attestation and (
                time.time() >= self._due or party.token != self._token
            ):
                news, self._token, expires = _renewed(self._folder)
                self._due = (time.time() + expires) / 2
                logger.info("secagg: %s", news)
        except (SecAggError, OSError) as error:
            logger.warning("secagg: the token in %s was not renewed: %s", self._folder, error)


def _renewed(folder: Path) -> tuple[str, str, int]:
    party, _ = open_party(folder)
    if (settings := party.policy.attestation) is None:
        raise ConfigError(f"{folder / POLICY} names no issuer: add an [attestation] table")
    host_and_port("attestation.issuer", settings.issuer)
    subject, audience = party.plan.subject(party.name), party.plan.audience
    given = request_token(
        settings.issuer,
        read_file(folder / tls.ISSUER_CERTIFICATE),
        Applicant(subject, party.key.public, audience),
        party.key,
        settings.kind,
        partial(_attester, settings, folder),
    )
    root = party.roots[subject.organisation]
    try:
        identity = verify_token(given.token, root, subject, audience, party.clock())
        revoked = RevocationList.verify(given.revocations, root, subject.organisation)
    except VerificationError as error:
        raise SecAggError(f"the issuer's answer was refused: {error}") from None
    take_credentials(folder, given.token, revoked)
    kind, until = identity.evidence.kind, date(identity.expires)
    news = f"{party.name} has a token on {kind} evidence, until {until}"
    return news, given.token, identity.expires


def _attester(settings: Attestation, folder: Path, pcrs: Sequence[int]) -> Attester:
    if settings.kind == "tpm":
        certificate = folder / settings.certificate if settings.certificate else None
        return TpmAttester(settings.tcti, pcrs, certificate)
    return VendorAttester(settings.command) if settings.kind == "vendor" else SoftwareAttester()
