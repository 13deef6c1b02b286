"""What a site has stored of the current round, and what every step needs to work with it."""

from collections.abc import Iterator
from functools import cached_property

from pydantic import Field

from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import Words
from secagg.crypto.sealing import seal
from secagg.errors import PeerError
from secagg.protocol import derivations
from secagg.protocol.messages import Train
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.site import contribution
from secagg.protocol.steps import Step
from secagg.protocol.store import Buffer
from secagg.protocol.terms import RoundSetup, Terms
from secagg.protocol.turn import Answer, Turn
from secagg.protocol.wire import Record
from secagg.tensors.layout import Group


class SiteRoundState(Record):
    """What a site has answered in a round, and the secrets and digests behind those answers."""

    setup: RoundSetup = Field(alias="opening")
    self_seed: bytes = b""  # drawn with the upload, so that no earlier backup holds it
    subject: bytes = b""  # see `repeats`
    answers: dict[str, Answer] = {}
    announcement: bytes = b""
    upload: bytes = b""
    drawn_uploads: dict[str, bytes] | None = None
    sketch_seed: bytes = b""
    accepted: tuple[str, ...] = ()
    transcript: bytes = b""
    claim_hashes: dict[str, bytes] = {}
    claimed_coordinate: int | None = None

    @classmethod
    def begin(cls, train: Train, digest: bytes) -> "SiteRoundState":
        setup = RoundSetup(train=train, train_digest=digest, announced={})
        return cls(setup=setup)


class SiteRound(Turn[SiteRoundState]):
    """A site in a round, as the common steps, the scheme and the judge all see it."""

    @property
    def site(self) -> str:
        return self.party.name

    @cached_property
    def terms(self) -> Terms:
        """Known from the upload on, once its own announcement and any key are in the state."""
        return Terms(self.party.plan, self.party.plan_digest, self.state.setup)

    @cached_property
    def _change(self) -> Bytes:
        training = Step.TRAIN not in self.state.answers
        return contribution.read_change(self.store, just_written=training)

    def encoded(self, group: Group | None = None) -> Iterator[Words]:
        return contribution.encoded(self.store, self._change, self.terms, self.site, group)

    def seal_to_referee(self, what: str, data: bytes) -> bytes:
        binding = derivations.referee_binding(what, self.terms.context, self.site)
        return seal(self.session.members[REFEREE].sealing_key, data, binding)

    def require_own_upload(self, uploads: dict[str, bytes]) -> None:
        if uploads.get(self.site) != self.state.upload:
            raise PeerError(COORDINATOR, "listed an upload other than this site's own")


class HiddenUpdate(Buffer):
    """A masked or encrypted update, which is hashed as it is written."""

    def __init__(self, round_: SiteRound, size: int) -> None:
        super().__init__(size)
        self._hasher = derivations.bulk_hasher(round_.terms.upload_context, round_.site)

    def write(self, piece: Bytes) -> None:
        self._hasher.update(piece)
        super().write(piece)

    @cached_property
    def digest(self) -> bytes:
        return self._hasher.finalize()
