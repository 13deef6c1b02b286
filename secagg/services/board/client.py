"""The board as another machine reaches it. Whatever comes back is bounded, and then verified."""

import ssl
import time
from http import HTTPStatus
from pathlib import Path

import httpx

from secagg.enrolment.home import Home
from secagg.enrolment.invitation import Anchor, Invitation, Link
from secagg.enrolment.public_files import Bulletin
from secagg.enrolment.tls import BAD_CERTIFICATE
from secagg.errors import ConfigError, SecAggError, printable
from secagg.services.board.contents import (
    ANCHOR_ROUTE,
    BOARD_ROUTE,
    BULLETIN_ROUTE,
    MAX_ANCHOR_BYTES,
    MAX_BULLETIN_BYTES,
    MAX_INDEX_BYTES,
    PASS_HEADER,
    PASS_LABEL,
    Index,
    Pass,
)
from secagg.storage import party_folder as files
from secagg.transports.addresses import host_and_port
from secagg.validation import as_config_error

_PATIENCE_SECONDS = 10
_PAUSES = (0, 0.5, 2, 5)  # before each try, while the board is busy
_WHOLE_SECONDS = 120
_REASON_BYTES = 2**12
_REFUSALS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "does not know this organisation's key: its invitation has run out, "
    "or it was removed. Ask for a new one, and give it to `secagg join`",
    HTTPStatus.NOT_FOUND: "has no board: its operator must start it with `secagg host`",
    HTTPStatus.TOO_MANY_REQUESTS: "has had too many requests: wait a minute",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "finds the bulletin too large. If it stands behind a "
    "proxy, that must allow requests of 8 MiB",
}


def link_from(invitation: Invitation) -> Link:
    """Return the link to the server that the invitation pins."""
    host_and_port("the invitation's address", invitation.address)
    # This one request needs no trust: it carries no secret, and the pin verifies its answer.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    with httpx.Client(verify=unverified) as client:
        text = _request(client, invitation.address, ANCHOR_ROUTE, MAX_ANCHOR_BYTES)
    anchor = Anchor.parse(Path(f"the answer of {invitation.address}"), text or b"")
    if anchor.pin != invitation.pin:
        raise ConfigError(
            f"the server at {invitation.address} is not the one that this invitation is for: "
            "check that the invitation was copied exactly, or ask for a new one"
        )
    return Link(address=invitation.address, anchor=anchor, secret=invitation.secret)


class RemoteBoard:
    """The board that a party's folder is linked to."""

    def __init__(self, folder: Path, link: Link) -> None:
        home, self._address = Home(folder.absolute().parent), link.address
        # The root's pass also holds for a member that the board has yet to hear of.
        by_root = home.holds_root_of(folder)
        name, key = files.KeyFile.load(
            home.root / files.ROOT_KEY if by_root else folder / files.KEY
        )
        shown = Pass(
            organisation=files.OwnRoot.read(folder / files.OWN_ROOT).organisation,
            member=None if by_root else name,
            signature=key.sign(PASS_LABEL, link.anchor.place(link.address)),
            invitation=link.secret,
        )
        self._client = httpx.Client(
            verify=link.anchor.context(), headers={PASS_HEADER: shown.model_dump_json()}
        )

    def close(self) -> None:
        self._client.close()

    def index(self) -> Index:
        text = _request(self._client, self._address, BOARD_ROUTE, MAX_INDEX_BYTES)
        with as_config_error("the coordinator sent a bad index: "):
            return Index.model_validate_json(text or b"")

    def fetch(self, name: str) -> Bulletin | None:
        route = BULLETIN_ROUTE.format(name=name)
        text = _request(self._client, self._address, route, MAX_BULLETIN_BYTES, optional=True)
        if text is None:
            return None
        bulletin = Bulletin.parse_signed(Path(f"the coordinator's copy of {name}'s bulletin"), text)
        if bulletin.name != name:
            raise ConfigError(f"the coordinator sent {bulletin.name}'s bulletin as {name}'s")
        return bulletin

    def post(self, bulletin: Bulletin) -> None:
        if len(bulletin.signed_text) > MAX_BULLETIN_BYTES:
            raise ConfigError(
                f"{bulletin.name}'s bulletin is over {MAX_BULLETIN_BYTES >> 20} MiB: cancel its "
                "old jobs, each of which keeps a token for every member"
            )
        route = BULLETIN_ROUTE.format(name=bulletin.name)
        _request(self._client, self._address, route, 0, bulletin.signed_text)


def _request(
    client: httpx.Client,
    address: str,
    route: str,
    limit: int,
    body: bytes | None = None,
    *,
    optional: bool = False,
) -> bytes | None:
    method, url = "GET" if body is None else "PUT", f"https://{address}{route}"
    plain = {"accept-encoding": "identity"}  # so the limit is on what is held in memory
    try:
        for pause in _PAUSES:
            time.sleep(pause)
            with client.stream(
                method, url, content=body, headers=plain, timeout=_PATIENCE_SECONDS
            ) as answer:
                status = answer.status_code
                if answer.is_success:
                    return _bounded(answer, limit)
                if status == HTTPStatus.CONFLICT:
                    reason = _bounded(answer, _REASON_BYTES).decode(errors="replace")
                    raise ConfigError(f"the coordinator refused the bulletin: {printable(reason)}")
            if status != HTTPStatus.TOO_MANY_REQUESTS:
                break
    except httpx.HTTPError as error:
        raise SecAggError(unreachable(address, str(error) or "no answer")) from None
    if status == HTTPStatus.NOT_FOUND and optional:
        return None
    refusal = _REFUSALS.get(status)
    raise SecAggError(
        f"the coordinator {refusal}" if refusal else unreachable(address, f"status {status}")
    )


def _bounded(answer: httpx.Response, limit: int) -> bytes:
    text, deadline = bytearray(), time.monotonic() + _WHOLE_SECONDS
    for piece in answer.iter_raw():
        text += piece
        if len(text) > limit or time.monotonic() > deadline:
            raise SecAggError("the coordinator's answer is too long, or comes too slowly")
    return bytes(text)


def unreachable(address: str, cause: str) -> str:
    if BAD_CERTIFICATE in cause:
        return (
            f"the certificate of {address} is not the coordinator's ({printable(cause)}): check "
            "the address, let it past any proxy that inspects TLS, or ask whether it has new keys"
        )
    return (
        f"cannot reach {address} ({printable(cause)}): check that the coordinator is running, "
        "and that the firewalls at both ends allow this port"
    )
