"""What a site has stored of the current round, and what every step needs to work with it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field

from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import WORD, Words
from secagg.crypto.sealing import seal
from secagg.errors import PeerError
from secagg.protocol import derivations
from secagg.protocol.messages import Train
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.site import contribution
from secagg.protocol.steps import Step
from secagg.protocol.store import MemoryStore
from secagg.protocol.terms import RoundSetup, Terms
from secagg.protocol.turn import Answer, Turn
from secagg.protocol.wire import Record, is_unset, stored
from secagg.tensors import pages
from secagg.tensors.layout import Group, raw

_HIDDEN = f"{contribution.KEY}/hidden"


class SiteRoundState(Record):
    """What a site has answered in a round, and the secrets and digests behind those answers."""

    setup: RoundSetup = Field(alias="opening")
    self_seed: bytes = b""  # drawn with the upload, so that no earlier backup holds it
    subject: bytes = b""  # see `repeats`
    answers: dict[str, Answer] = {}
    announcement: bytes = b""
    tagged: contribution.Tagged | None = Field(None, exclude_if=is_unset)  # see `read_change`
    upload: bytes = b""
    drawn_uploads: dict[str, bytes] | None = None
    sketch_seed: bytes = b""
    own_envelope: bytes = Field(b"", exclude_if=is_unset)  # its share of its own sketch
    dealt: bytes = Field(b"", exclude_if=is_unset)  # the digest of the other jurors' shares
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
        just_written = Step.TRAIN not in self.state.answers
        return contribution.read_change(self.store, None if just_written else self.state.tagged)

    def encoded(self, group: Group | None = None) -> Iterator[Words]:
        return contribution.encoded(self.store, self._change, self.terms, self.site, group)

    def seal_to_referee(self, what: str, data: bytes) -> bytes:
        binding = derivations.referee_binding(what, self.terms.context, self.site)
        return seal(self.session.members[REFEREE].sealing_key, data, binding)

    def require_own_upload(self, uploads: dict[str, bytes]) -> None:
        if uploads.get(self.site) != self.state.upload:
            raise PeerError(COORDINATOR, "listed an upload other than this site's own")


@dataclass(frozen=True)
class HiddenUpdate:
    """A masked or encrypted update, and its digest."""

    value: Bytes = field(repr=False)
    digest: bytes

    @classmethod
    def of(cls, round_: SiteRound, size: int, pieces: Iterable[Bytes]) -> Self:
        """Join and hash the pieces. A large update goes through the store, which may map it."""
        hasher = derivations.bulk_hasher(round_.terms.upload_context, round_.site)
        store = round_.store if size >= pages.LARGE_BYTES else MemoryStore()
        with store.writer(_HIDDEN, size, durable=False) as write:
            for piece in pieces:
                hasher.update(piece)
                write(piece)
        value = stored(store, _HIDDEN)
        store.erase(_HIDDEN)  # it lasts for as long as `value` does
        return cls(value, hasher.finalize())

    @classmethod
    def on_top_of(cls, round_: SiteRound, masks: Words, pieces: Iterable[Bytes]) -> Self:
        """Add the pieces to the sum of the masks that they still lack, in place."""
        hasher, rest = derivations.bulk_hasher(round_.terms.upload_context, round_.site), masks
        for chunk in (np.frombuffer(piece, WORD) for piece in pieces):
            hidden, rest = rest[: len(chunk)], rest[len(chunk) :]
            hidden += chunk
            hasher.update(raw(hidden))
        return cls(raw(masks), hasher.finalize())
