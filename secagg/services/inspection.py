"""A token in plain words, and whether a party would take it."""

from collections.abc import Iterator
from pathlib import Path

from secagg.crypto.signing import fingerprint
from secagg.errors import ConfigError, VerificationError, printable
from secagg.identity.tokens import Claims, date
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.revocations import Revocations
from secagg.storage.party_folder import KEY, TOKEN, open_party, read_file
from secagg.validation import as_config_error

_MEANINGS = {
    "software": "the holder's own word for its code; it shows drift, not honesty",
    "tpm": "a quote from a TPM whose maker the issuer trusts",
    "tpm-emulated": "a quote from an EMULATED TPM, which proves nothing about a machine",
    "vendor": "a token from a hardware vendor's attestation service",
}


def inspect(path: Path, judge: Path | None) -> Iterator[str]:
    """Yield what a token says, line by line, and then raise if it would be refused."""
    path = path / TOKEN if path.is_dir() else path
    token = read_file(path).decode("utf-8-sig", errors="replace").strip()
    with as_config_error(f"{path} would be refused: "):
        claims = Claims.peek(token)
    yield "it says:"
    yield f"  holder       {printable(claims.sub)}"
    yield f"  key          {fingerprint(claims.key().raw)}"
    yield f"  issuer       {printable(claims.iss)}"
    yield f"  federation   {printable(claims.aud)}"
    yield f"  valid        from {date(claims.iat)} until {date(claims.exp)}"
    yield f"  evidence     {claims.evidence}: {_MEANINGS[claims.evidence]}"
    yield f"  measurement  {printable(claims.measurements[0][1])}"
    if judge is None and not (path.parent / KEY).exists():
        raise ConfigError("none of that is verified: name a party's folder with --at")
    party, store = open_party(judge or path.parent)
    name = claims.sub.rpartition("/")[2]
    try:
        if name not in (COORDINATOR, *party.plan.members):
            raise VerificationError("its holder is not in the plan")
        identity = party.gate.verify_token(token, name, party.clock())
        Revocations(party, store).vouched_until(name, identity.key.raw, identity.expires)
    except VerificationError as error:
        raise VerificationError(f"{party.name} would refuse it: {error}") from None
    yield f"{party.name} would accept it, from whoever proves that it holds that key"
