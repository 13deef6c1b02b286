"""An organisation's issuer as a gRPC service: evidence in, a short-lived token out."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from secagg.crypto.signing import VerifyingKey
from secagg.enrolment import tls
from secagg.enrolment.organisation import Organisation, open_organisation
from secagg.enrolment.references import References
from secagg.errors import VerificationError, logger, printable
from secagg.identity.issuer import Answer, Applicant, Examiner
from secagg.identity.tokens import Subject
from secagg.services.rate_limit import RateLimit
from secagg.storage.party_folder import read_file
from secagg.transports.rpc.channels import listening
from secagg.transports.rpc.issuer_client import MAX_MESSAGE_BYTES, SERVICE
from secagg.transports.rpc.issuer_pb2 import Application, Attestation, Credentials, Nonce

REQUESTS_PER_HOST = 60  # in each minute
REQUESTS_IN_ALL = 1200
PATIENCE_SECONDS = 5

_OPEN_PER_HOST = 3
_WORKERS = 32


@contextmanager
def serving(root: Path, references: Path, listen: str) -> Iterator[str]:
    """Serve until the block ends, and yield the address.

    Both files are read for each request, so a revocation or a new value counts at once.
    """
    References.read(references)
    with open_organisation(root):
        keys = [(read_file(root / tls.KEY), read_file(root / tls.CERTIFICATE))]
    issuer = _Issuer(root, references)
    limit = RateLimit(REQUESTS_PER_HOST, REQUESTS_IN_ALL, _OPEN_PER_HOST)
    methods = {
        name: grpc.stream_unary_rpc_method_handler(
            partial(_guarded, limit, act), request.FromString, reply.SerializeToString
        )
        for name, act, request, reply in (
            ("Challenge", issuer.challenge, Application, Nonce),
            ("Issue", issuer.issue, Attestation, Credentials),
        )
    }
    with listening(
        listen, grpc.ssl_server_credentials(keys), SERVICE, methods, MAX_MESSAGE_BYTES, _WORKERS
    ) as address:
        yield address


class _Issuer:
    def __init__(self, root: Path, references: Path) -> None:
        self._root = root
        self._references = references
        self._examiner = Examiner()

    def challenge(self, asked: Application) -> Nonce:
        with open_organisation(self._root) as organisation:
            applicant = _applicant(organisation, asked)
        reference = References.read(self._references).of(asked.name, asked.kind)
        nonce, challenge = self._examiner.challenge(
            applicant, reference.appraiser, asked.offer, time.time()
        )
        return Nonce(nonce=nonce, challenge=challenge, pcrs=reference.pcrs)

    def issue(self, given: Attestation) -> Credentials:
        asked, now = given.application, time.time()
        answer = Answer(asked.offer, given.nonce, given.evidence, given.signature)
        with open_organisation(self._root) as organisation:
            applicant = _applicant(organisation, asked)
            references = References.read(self._references)
            reference = references.of(asked.name, asked.kind)
            evidence = self._examiner.appraise(applicant, reference.appraiser, answer, now)
            organisation.keep_fresh()
            token = applicant.token(organisation.root, evidence, now, references.lifetime)
        logger.info("issued a token to %s: %s, %s", asked.name, evidence.kind, evidence.measurement)
        return Credentials(token=token, revocations=organisation.bulletin.revocations)


def _applicant(organisation: Organisation, asked: Application) -> Applicant:
    name, plan = asked.name, organisation.plan
    if asked.audience:
        plan = next((each for each in organisation.plans if each.audience == asked.audience), None)
    listing = organisation.bulletin.members.get(name)
    if listing is None:
        raise VerificationError(f"{organisation.name} has not enrolled it, or has revoked it")
    subject = Subject(organisation.name, listing.request.role, name)
    if plan is None or not plan.names(subject):
        raise VerificationError(f"{organisation.name} has signed no plan that names it")
    return Applicant(subject, VerifyingKey(listing.request.key), plan.audience)


def _guarded(
    limit: RateLimit,
    act: Callable[[Any], Any],
    requests: Iterator[Any],
    context: grpc.ServicerContext,
) -> Any:
    """It takes a stream, so that a caller who sends nothing can be counted and cut off."""
    host = context.peer().rpartition(":")[0]
    if not limit.allows(host):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many requests: wait a minute")
    deadline = threading.Timer(PATIENCE_SECONDS, context.cancel)
    deadline.start()
    try:
        request = next(requests, None)
        deadline.cancel()
        return _answered(act, request, context) if request is not None else context.cancel()
    finally:
        deadline.cancel()
        limit.release(host)


def _answered(act: Callable[[Any], Any], request: Any, context: grpc.ServicerContext) -> Any:
    try:
        return act(request)
    except VerificationError as error:
        name = getattr(request, "application", request).name
        logger.warning("refused %s: %s", printable(name), error)
        context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
    except Exception:
        logger.exception("failed")
        context.abort(grpc.StatusCode.INTERNAL, "it failed; its own log has the details")
