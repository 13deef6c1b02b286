"""The coordinator's side of the bound on distance: it sets challenges, and times the responses.

A site opens a burst with its token, and is given a challenge. It posts each response to the path
that names the challenge, and is given the next. The clock starts before a challenge is drawn and
stops once the whole response is here, so whatever else takes time makes a site seem only farther.
"""

import hmac
import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from secagg.crypto.signing import SIGNATURE_BYTES, VerifyingKey, fingerprint
from secagg.errors import SecAggError, VerificationError
from secagg.identity.tokens import MAX_TOKEN_BYTES
from secagg.protocol.distance import CHALLENGE_BYTES, TRIES, WINDOW_SECONDS, verify_response
from secagg.services.flower_runtime.node_auth import is_signed
from secagg.services.listeners import admit
from secagg.storage.party_folder import open_party
from secagg.transports.distances import RoundTrip

DISTANCE_ROUTE = "/secagg/distance"
CHALLENGE_HEADER = "secagg-challenge"
LEAST_HEADER = "secagg-least-microseconds"

_KEPT_TRIES = 256  # of each site: more than its window holds, unless it hurries


@dataclass(frozen=True)
class _Challenge:
    key: VerifyingKey  # which its token attests
    plan: bytes
    left: int = TRIES
    since: float = 0.0
    value: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class _Try:
    since: float
    seconds: float
    key: str


class Challenges:
    """Each site's one open challenge, and its latest tries."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock = folder, clock
        self._open: dict[str, _Challenge] = {}
        self._tries: dict[str, deque[_Try]] = {}

    def least(self, site: str) -> RoundTrip | None:
        """Return the site's quickest try in the window, of those by the key that it used last."""
        tries, oldest = tuple(self._tries.get(site, ())), self._clock() - WINDOW_SECONDS
        recent = [
            each.seconds for each in tries if each.since > oldest and each.key == tries[-1].key
        ]
        if not recent:
            return None
        return RoundTrip(key=tries[-1].key, microseconds=math.ceil(min(recent) * 1e6))

    async def answer(self, request: Request, node: bytes, nodes: Mapping[str, bytes]) -> Response:
        """Answer a request in the name of the key `node`. `nodes` has those that are let in."""
        # An organisation can publish another's node key as its own, so the token tells who it is.
        if not (names := [name for name, key in nodes.items() if key == node]):
            return Response(status_code=HTTPStatus.UNAUTHORIZED)
        named = request.scope["path"].removeprefix(DISTANCE_ROUTE).removeprefix("/")
        size = int(request.headers.get("content-length", "0"))
        most = SIGNATURE_BYTES if named else MAX_TOKEN_BYTES
        if "transfer-encoding" in request.headers or size > most:
            return Response(status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        try:
            for site in names:
                if named and (challenge := self._take(site, named)):
                    return self._time(site, challenge, await request.body())
            if not named and is_signed(request.headers, node):
                admit(request.scope, node)
                return self._begin(names, await request.body())
        except VerificationError:
            return Response(status_code=HTTPStatus.FORBIDDEN)
        except (SecAggError, OSError):  # as while the folder takes its next plan
            return Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE)
        return Response(status_code=HTTPStatus.UNAUTHORIZED)

    def _begin(self, names: Collection[str], token: bytes) -> Response:
        party, text = open_party(self._folder)[0], token.decode(errors="replace")
        for site in party.plan.sites.keys() & names:
            with suppress(VerificationError):
                identity = party.gate.verify_token(text, site, party.clock())
                return self._set(site, _Challenge(identity.key, party.plan_digest))
        raise VerificationError("its token is not that of a site with this node key")

    def _take(self, site: str, named: str) -> _Challenge | None:
        """A node's key is public, so only whoever knows a challenge may use it up."""
        challenge = self._open.get(site)
        if challenge and hmac.compare_digest(challenge.value.hex().encode(), named.encode()):
            return self._open.pop(site)
        return None

    def _time(self, site: str, challenge: _Challenge, response: bytes) -> Response:
        seconds = self._clock() - challenge.since
        verify_response(challenge.key, challenge.plan, challenge.value, response)
        tries = self._tries.setdefault(site, deque(maxlen=_KEPT_TRIES))
        tries.append(_Try(challenge.since, seconds, fingerprint(challenge.key.raw)))
        if challenge.left > 1:
            return self._set(site, replace(challenge, left=challenge.left - 1))
        least = self.least(site)
        return Response(headers={LEAST_HEADER: str(least.microseconds)} if least else {})

    def _set(self, site: str, challenge: _Challenge) -> Response:
        since, value = self._clock(), secrets.token_bytes(CHALLENGE_BYTES)
        self._open[site] = replace(challenge, since=since, value=value)
        return Response(headers={CHALLENGE_HEADER: value.hex()})
