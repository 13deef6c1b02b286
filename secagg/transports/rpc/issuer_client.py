"""A party's calls to its organisation's issuer."""

from collections.abc import Callable, Sequence

import grpc

from secagg.crypto.signing import SigningKey
from secagg.enrolment.tls import ISSUER
from secagg.errors import SecAggError, printable
from secagg.identity.evidence import MAX_EVIDENCE_BYTES, Attester
from secagg.identity.issuer import Applicant, sign_evidence
from secagg.transports.rpc.channels import pinned_channel
from secagg.transports.rpc.issuer_pb2 import Application, Attestation, Credentials, Nonce

SERVICE = "secagg.v1.Issuer"
MAX_MESSAGE_BYTES = 3 * MAX_EVIDENCE_BYTES

_PATIENCE_SECONDS = 30

AttesterFor = Callable[[Sequence[int]], Attester]  # given the PCRs that the issuer wants


def request_token(
    address: str,
    certificate: bytes,
    applicant: Applicant,
    key: SigningKey,
    kind: str,
    attester: AttesterFor,
) -> Credentials:
    """What comes back is not yet verified."""
    with pinned_channel(address, ISSUER, grpc.ssl_channel_credentials(certificate)) as channel:
        challenge = channel.unary_unary(
            f"/{SERVICE}/Challenge", Application.SerializeToString, Nonce.FromString
        )
        issue = channel.unary_unary(
            f"/{SERVICE}/Issue", Attestation.SerializeToString, Credentials.FromString
        )
        name, offer = applicant.subject.name, attester([0]).offer()
        asked = Application(name=name, kind=kind, offer=offer, audience=applicant.audience)
        try:
            given = challenge(asked, timeout=_PATIENCE_SECONDS)
            binding = applicant.binding(given.nonce)
            evidence = attester(given.pcrs).attest(binding, given.challenge)
            signature = sign_evidence(key, binding, evidence)
            answer = Attestation(
                application=asked, nonce=given.nonce, evidence=evidence, signature=signature
            )
            credentials: Credentials = issue(answer, timeout=_PATIENCE_SECONDS)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                raise SecAggError(
                    f"{address} is down, or is not this organisation's issuer"
                ) from None
            raise SecAggError(f"the issuer gave no token: {printable(error.details())}") from None
    return credentials
