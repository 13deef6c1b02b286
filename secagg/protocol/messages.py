"""Every statement of the protocol, with the bounds on its fields."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from secagg.crypto import sealing
from secagg.crypto.field import ELEMENT_BYTES
from secagg.crypto.hashing import DIGEST_BYTES, SEED_BYTES
from secagg.crypto.shamir import SHARE_BYTES
from secagg.crypto.shared_vectors import PROBES
from secagg.crypto.signing import VerifyingKey
from secagg.errors import MAX_REASON, VerificationError, printable
from secagg.identity.revocation import MAX_LIST_BYTES
from secagg.identity.tokens import MAX_TOKEN_BYTES
from secagg.protocol.plan import Weight
from secagg.protocol.policy import Limits
from secagg.protocol.wire import (
    KIB,
    MAX_ITEMS,
    MAX_SITES,
    BySite,
    Count,
    Digest,
    Name,
    Names,
    Record,
    Scope,
    Seed,
    Signed,
    Statement,
    is_unset,
)
from secagg.tensors import sketch
from secagg.tensors.change import MAX_MAGNITUDE, ZERO_MAGNITUDE
from secagg.tensors.layout import MAX_RECORDS, Kind, record_of

MAX_VALUES = 2**32
MAX_ENCRYPTED_VALUES = 2**28
MAX_METRICS = 128
MAX_METRIC_VALUES = MAX_ITEMS
MAX_METRIC_NAME = 64
COUNT = "»"  # a metric whose name begins so is added up with no weights, as in a tally
MAX_CHECKSUM_BYTES = 520 * KIB  # enough for MAX_ENCRYPTED_VALUES
MAX_GROUPS = MAX_RECORDS + 1  # the last is of the running statistics

Magnitude = Annotated[int, Field(ge=ZERO_MAGNITUDE, le=MAX_MAGNITUDE)]
ReasonText = Annotated[str, Field(max_length=MAX_REASON), AfterValidator(printable)]
MetricName = Annotated[str, Field(max_length=MAX_METRIC_NAME)]
_MetricSize = Annotated[int, Field(ge=0, le=MAX_METRIC_VALUES)] | None  # None for a single number
_Exponent = Annotated[int, Field(ge=-600, le=600)]
_Coordinate = Annotated[int, Field(ge=0, lt=MAX_GROUPS * sketch.SIZE)]  # a place in the sketches
_Revocations = Annotated[bytes, Field(max_length=MAX_LIST_BYTES)]
_TrendValue = Annotated[float, Field(gt=-(2.0**MAX_MAGNITUDE), lt=2.0**MAX_MAGNITUDE)]
_Dimension = Annotated[int, Field(ge=0, le=MAX_VALUES)]
_Shape = Annotated[tuple[_Dimension, ...], Field(max_length=32)]
_TensorName = Annotated[str, Field(max_length=512)]
TensorSpecs = Annotated[tuple[tuple[_TensorName, _Shape, Kind], ...], Field(max_length=MAX_ITEMS)]


def _exactly(size: int) -> object:
    return Field(min_length=size, max_length=size)


class Request(Statement):
    """To a site or the referee. It may enclose one statement from each site."""

    @classmethod
    def max_bytes(cls, sites: int) -> int:
        return 4 * KIB * KIB + sites * (Statement.max_bytes(sites) + 4 * KIB)


class Dealing(Statement):
    """From a site, with something in it for each of its peers."""

    @classmethod
    def max_bytes(cls, sites: int) -> int:
        return Statement.max_bytes(sites) + sites * (6 * KIB + 40 * sites)


class Acknowledgement(Statement):
    """A party's word that it has acted on the request with this digest."""

    request: Digest


class Locked(Record):
    """An answer under a `lock.Lock`, and its author's part in opening the other members'."""

    answer: bytes
    shares: BySite[Annotated[bytes, _exactly(SHARE_BYTES + sealing.ENCRYPT_OVERHEAD)]]  # of its key
    pads: BySite[Seed]  # for the shares that the others made out to it


# Enrolment


class Introduction(Statement):
    """A party's credentials, with which the two ends of a connection begin."""

    max_items: ClassVar[int] = 16  # it is parsed before it can be verified

    token: Annotated[str, Field(max_length=MAX_TOKEN_BYTES)]
    revocations: _Revocations  # its own organisation's, so that a renewal needs no other courier
    plan: Digest
    challenge: Digest


class Hello(Introduction):
    """The coordinator's invitation to a run."""


class Join(Introduction):
    """A member's answer to `Hello`, with the key to which others seal things in this run."""

    sealing_key: Annotated[bytes, _exactly(sealing.PUBLIC_KEY_BYTES)]
    news: _Revocations = b""  # any organisation's, if the coordinator has shown only an older one


class Roster(Request):
    """Every member's `Join`, so that each can verify all the others."""

    version: Count
    joins: BySite[Signed]
    revocations: Annotated[dict[Name, _Revocations], Field(max_length=MAX_SITES + 2)]

    @classmethod
    def max_bytes(cls, sites: int) -> int:
        return super().max_bytes(sites) + (sites + 2) * MAX_LIST_BYTES


class Half(Statement):
    """One site's half of a pair secret and its half of the pair's share secret, sealed."""

    recipient: Name
    keys: Digest  # of both sites' public keys
    sealed: bytes  # under a jury, with the seed of the juror's key
    commitment: Digest
    # Under a jury: the key to the shares that the recipient, and nobody else, deals to the sender.
    juror_key: bytes | None = Field(None, max_length=sealing.PUBLIC_KEY_BYTES, exclude_if=is_unset)

    @classmethod
    def max_bytes(cls, sites: int) -> int:
        return 4 * KIB

    @classmethod
    def verify(
        cls, signed: Signed, key: VerifyingKey, sender: str, scope: Scope, sites: int
    ) -> Self:
        half = super().verify(signed, key, sender, scope, sites)
        # A release without juries would refuse a request that enclosed a longer one.
        if half.juror_key is None and len(signed.body) > 2 * KIB:
            raise VerificationError("it is too long for a half with no juror's key")
        seeds = (2, 3) if half.juror_key else (2,)
        if len(half.sealed) not in (count * SEED_BYTES + sealing.SEAL_OVERHEAD for count in seeds):
            raise VerificationError("what it seals has the wrong size")
        return half


class Halves(Dealing):
    """A site's half of its pair secret with each peer."""

    halves: BySite[Signed]  # by recipient


class Pair(Request):
    """The halves that a site's peers have dealt to it."""

    roster: Digest
    halves: BySite[Signed]  # by sender


class Leave(Request):
    """The end of the run."""

    log: Digest  # the head of the audit log
    rounds: Count
    model: Digest  # the last one
    file: Digest  # the SHA-256 of its file, which travels beside this statement to the sites


# A round


class KeyRequest(Request):
    """Asks the referee for the round's CKKS key."""


class RoundKey(Statement):
    """The referee's public CKKS key for one round."""

    key: bytes


class Proposal(Record):
    """The terms that the coordinator expects a round's announcements to allow."""

    scales: Annotated[tuple[_Exponent, ...], Field(max_length=MAX_ITEMS)]  # as powers of two
    metrics: Annotated[dict[MetricName, _MetricSize], Field(max_length=MAX_METRICS)]
    weights: BySite[Weight]  # if there are any, the sites may upload with their announcements

    @property
    def factors(self) -> list[float]:
        return [2.0**exponent for exponent in self.scales]


class Train(Request):
    """The start of a round: who is asked to train, and on which model."""

    roster: Digest
    cohort: Names
    model: Digest  # of the model and all that was sent along with it
    tensors: TensorSpecs
    commitment: Digest  # to the nonce
    tally: bool = False  # a sum of statistics or scores, which no filter judges
    log: Digest  # the head of the audit log, for which the whole cohort thereby signs
    proposal: Proposal | None = Field(None, exclude_if=is_unset)
    tag: Digest | None = Field(None, exclude_if=is_unset)  # commits to the seed of the tags

    @model_validator(mode="after")
    def _is_one_model(self) -> Self:
        if len({name for name, _, _ in self.tensors}) != len(self.tensors):
            raise ValueError("two tensors have one name")
        if sum(math.prod(shape) for _, shape, _ in self.tensors) > MAX_VALUES:
            raise ValueError(f"the model has more than {MAX_VALUES} values")
        if len({record_of(name) for name, _, _ in self.tensors}) > MAX_RECORDS:
            raise ValueError(f"it has more than {MAX_RECORDS} ArrayRecords")
        if self.invites and self.invites.weights.keys() != set(self.cohort):
            raise ValueError("it proposes weights for other sites than those that it asks")
        return self

    @property
    def invites(self) -> Proposal | None:
        """The terms under which sites may upload early, if they may."""
        return self.proposal if self.proposal and self.proposal.weights else None


class Metric(Record):
    """The shape and rough size of one of a site's training metrics."""

    size: _MetricSize
    magnitude: Magnitude

    @property
    def count(self) -> int:
        return 1 if self.size is None else self.size


class Announcement(Statement):
    """A site's weight, the rough size of its update, and its policy's limits."""

    may_be_joint: ClassVar[bool] = True
    may_have_macs: ClassVar[bool] = True

    request: Digest
    settings: Digest
    weight: Weight
    length: Magnitude  # of the parameters, or of the first record's; used with a filter
    magnitudes: tuple[Magnitude, ...]  # of each tensor that has a scale of its own
    metrics: Annotated[dict[MetricName, Metric], Field(max_length=MAX_METRICS)]
    limits: Limits
    unpaired: Names  # members of the cohort with whom it has no pair secret
    statistics: Magnitude | None = Field(None, exclude_if=is_unset)  # their length, as a group
    sizes: bytes = Field(b"", exclude_if=is_unset)  # each tensor's length and largest value
    # The length of each record after the first, when several are summed.
    records: tuple[Magnitude, ...] = Field((), max_length=MAX_RECORDS - 1, exclude_if=is_unset)
    # In answer to a proposal: that its policy lets it make no early uploads.
    waits: Literal[True] | None = Field(None, exclude_if=is_unset)

    @property
    def lengths(self) -> tuple[int, ...]:
        """The magnitude of each group's length."""
        return (self.length, *self.records, *([] if self.statistics is None else [self.statistics]))


class Announcements(Request):
    """The cohort's announcements, from which every party works out the same terms."""

    may_be_joint: ClassVar[bool] = True

    announcements: BySite[Signed]
    key: Signed | None = None  # the referee's, under CKKS
    early: Literal[True] | None = Field(None, exclude_if=is_unset)  # if the early uploads stand
    tag_seed: Seed | None = Field(None, exclude_if=is_unset)  # which the referee must not see


class SealedShares(Record):
    """The shares of one dealer's seeds that one holder gets, encrypted for it."""

    sealed: Annotated[bytes, Field(max_length=MAX_SITES * SHARE_BYTES + sealing.ENCRYPT_OVERHEAD)]
    digest: Digest  # of the hashes of the shares inside


class Upload(Dealing):
    """A site's commitment to its hidden update."""

    may_be_joint: ClassVar[bool] = True

    context: Digest
    hidden: Digest  # of the hidden update, which travels beside this statement
    commitments: BySite[Digest] = {}  # to each pair seed, and under its own name to its self seed
    shares: BySite[SealedShares] = {}  # by holder
    checksums: bytes = b""  # in place of those two under CKKS, sealed to the referee
    rest: Digest | None = Field(None, exclude_if=is_unset)  # of the words that no relay adds up

    @classmethod
    def max_bytes(cls, sites: int) -> int:
        return super().max_bytes(sites) + MAX_CHECKSUM_BYTES


class Gather(Request):
    """Asks a relay to add up the first `words` of these uploads, which have `size` words each."""

    context: Digest
    uploads: BySite[Digest]
    size: Count
    words: Count


class Gathered(Statement):
    """A relay's word on which uploads it has added up."""

    request: Digest
    uploads: BySite[Digest]
    sum: Digest  # the SHA-256 of the sum, which travels beside this statement


class Draw(Request):
    """Reveals the nonce that, with the uploads' digests, fixes the sketch's map."""

    may_be_joint: ClassVar[bool] = True

    nonce: Seed
    uploads: BySite[Digest]
    reserves: Names = Field((), exclude_if=is_unset)  # sites with no upload that may be jurors


class Case(Record):
    """All that a jury's work on a round rests on. Each dealer signs its digest."""

    context: Digest
    draw: Digest
    roster: Digest
    cohort: Names  # the sites among which the verdict needs a quorum
    dealers: Names  # the sites with an upload
    jurors: Names
    groups: Annotated[int, Field(ge=1, le=MAX_GROUPS)]


class Dealt(Record):
    """A dealer's commitment to each juror's share of its sketch, and its proof that they fit."""

    case: Digest
    commitments: Annotated[bytes, Field(max_length=MAX_SITES * DIGEST_BYTES)]
    proof: Annotated[bytes, Field(max_length=(PROBES + 2 * MAX_SITES) * ELEMENT_BYTES)]
    sealed_to: Names = ()  # the jurors that gave it a key, and not that key's seed


class SketchReport(Statement):
    """A site's sketch of its update."""

    may_have_macs: ClassVar[bool] = True

    context: Digest
    draw: Digest
    sketch: bytes  # sealed to a referee; empty for a jury, whose shares travel beside it
    dealt: Dealt | None = Field(None, exclude_if=is_unset)


class ProductsRequest(Request):
    """Asks the jury for the sketches' inner products. A juror's shares travel beside it."""

    case: Case
    reports: BySite[Signed]
    trend: Annotated[bytes, Field(max_length=MAX_GROUPS * sketch.BYTES)]  # its sketches


class Products(Dealing):
    """A juror's share of each inner product between the sketches that it holds and the trend's."""

    request: Digest
    shown: BySite[Seed]  # of its key for each dealer whose share is bad; it holds all the others
    locked: Locked

    @classmethod
    def max_bytes(cls, sites: int) -> int:
        return super().max_bytes(sites) + MAX_GROUPS * sites * (sites + 3) // 2 * ELEMENT_BYTES


class VerdictRequest(Request):
    """All that the referee needs for a verdict. It holds the nonce's commitment, not the nonce."""

    train: Signed
    announcements: BySite[Signed]
    uploads: BySite[Digest]
    statements: BySite[Signed]  # on the uploads, under CKKS
    reports: BySite[Signed]
    trend: Annotated[
        tuple[_TrendValue, ...], Field(max_length=MAX_RECORDS * sketch.SIZE)
    ]  # by record
    early: Literal[True] | None = Field(None, exclude_if=is_unset)  # as in `Announcements`
    benched: Names = Field((), exclude_if=is_unset)  # to leave out, in the search for a spoiler

    @classmethod
    def label(cls) -> str:
        return "Hearing"

    @classmethod
    def max_bytes(cls, sites: int) -> int:
        upload = Statement.max_packet_bytes(sites) + MAX_CHECKSUM_BYTES
        return 3 * Request.max_bytes(sites) + sites * upload


class Verdict(Request):
    """Who is accepted, and why the others are not. The judge signs it."""

    context: Digest
    uploads: BySite[Digest]
    accepted: Names
    rejected: BySite[ReasonText]
    flagged: BySite[ReasonText]  # by the filter, whether or not the plan enforces its rule
    sketch_sum: Digest | None  # only if the set may be opened


class Confirmation(Statement):
    """A site's word that this is the only verdict that it will act on."""

    may_be_joint: ClassVar[bool] = True

    transcript: Digest


class Quorum(Request):
    """Enough confirmations of one verdict for sites to release their seeds."""

    confirmations: BySite[Signed]
    verdict: Signed | None = Field(None, exclude_if=is_unset)  # for jurors, who need not confirm


class Seeds(Statement):
    """The seeds whose masks would not cancel in the accepted sum."""

    may_be_joint: ClassVar[bool] = True

    seeds: BySite[Seed]  # named as in the upload's commitments
    total: bytes = Field(b"", exclude_if=is_unset)  # a juror's share of the accepted sketches' sum


class Vanished(Request):
    """Asks a site to open its shares of accepted sites that did not release their seeds."""

    shares: BySite[SealedShares]  # by dealer


class Shares(Dealing):
    """For each dealer and each of its seeds: the share, or its hash if the seed stays secret."""

    shares: BySite[
        tuple[Annotated[bytes, Field(min_length=DIGEST_BYTES, max_length=SHARE_BYTES)], ...]
    ]


class Open(Request):
    """Asks the referee to decrypt the sum."""

    ciphertexts: Digest  # of the encrypted sum, which travels beside this statement


class Opened(Statement):
    """The referee's answer to `Open`."""

    sum: Digest | None  # likewise; None if the ciphertexts were not the accepted sites' sum
    pad: Annotated[int, Field(ge=0, lt=2**61)] | None = Field(
        None, exclude_if=is_unset
    )  # of the tags


class Close(Request):
    """The end of a round, for those who still hold something of it."""

    notices: BySite[ReasonText] = {}  # why a site will be kept out of later rounds


# Outside a round


class Question(Introduction):
    """A request for a few scalars in the clear. Its challenge begins with the time."""

    content: Digest  # of the message's type and all that it holds


class ClearAnswer(Statement):
    """A site's word that it answered a `Question` with the content that has this digest."""

    request: Digest
    content: Digest


# Blame


class Blame(Request):
    """Asks an accepted site for its claims, after the check of the sum has failed."""

    coordinate: _Coordinate | None = Field(None, exclude_if=is_unset)  # the only one, under a jury


class Claims(Dealing):
    """The sketch of each mask that a site shares with an accepted neighbour."""

    transcript: Digest
    hashes: BySite[Digest]  # of each claim, so that anyone can see two of them conflict
    claims: bytes  # sealed to the referee, if there is one
    coordinate: _Coordinate | None = Field(None, exclude_if=is_unset)


class CoordinateRequest(Request):
    """Asks the jury to open one number of each accepted sketch, at which the check failed."""

    coordinate: _Coordinate


class Coordinate(Dealing):
    """A juror's share of that number in each accepted sketch."""

    request: Digest
    locked: Locked


class EnclosingClaims(Request):
    """A request that carries sites' signed claims."""

    claims: BySite[Signed]

    @classmethod
    def max_bytes(cls, sites: int) -> int:
        return super().max_bytes(sites) + sites * Claims.max_packet_bytes(sites)


class Arbitration(EnclosingClaims):
    """Asks the referee whose claims do not add up to their sketches."""

    residuals: BySite[Annotated[bytes, Field(max_length=MAX_GROUPS * 4 * sketch.SIZE)]]


class Finding(Statement):
    """The referee's answer to `Arbitration`."""

    liars: Names


class Dispute(EnclosingClaims):
    """Shows a site the claims of neighbours that conflict with its own."""


class Disclosure(Statement):
    """A site's pair secrets that are in dispute."""

    halves: BySite[tuple[Seed, Seed]]  # the site's own, and that neighbour's
