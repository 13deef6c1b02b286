"""Noticing a request for what the site has already put into a sum.

Two sums of the same work, one of them without some site, differ by that site's part. Honest runs
repeat too, after a void round, so only the site's policy can make it refuse.
"""

from functools import partial

from secagg.crypto.hashing import Bytes, digest
from secagg.errors import Declined, logger
from secagg.protocol.site import contribution
from secagg.protocol.site.contribution import Assignment
from secagg.protocol.site.round import SiteRound
from secagg.protocol.wire import stored

_SUBJECT_BYTES = 16


def noticed(round_: SiteRound, assignment: Assignment, uploaded: bytes) -> bytes:
    """Return what this round is about, having looked for it among the `uploaded` subjects.

    The config is no part of it, or a new round number would hide a repeat. A tally goes by its
    result, as many a tally does not depend on the model. So do counts that ride with an update.
    """
    if not assignment.model:
        return b""
    tally = partial(_noticed, round_, uploaded, "the same tally")
    if assignment.tally:
        return tally(stored(round_.store, contribution.CHANGE))
    subject = _noticed(round_, uploaded, "an update of the same model", assignment.model)
    return subject + (tally(counts) if (counts := contribution.counts(round_.store)) else b"")


def _noticed(round_: SiteRound, uploaded: bytes, what: str, about: Bytes) -> bytes:
    subject = digest("subject", about)[:_SUBJECT_BYTES]
    if times := uploaded.count(subject):
        if (most := round_.party.policy.max_repeats) is not None and times > most:
            raise Declined(f"it has given {what} before, and its policy's max_repeats is {most}")
        logger.warning(
            "secagg: %s is asked in round %d for %s as in %d earlier. That is usual after a void "
            "round or in a new run; otherwise the coordinator may be subtracting sums",
            round_.site,
            round_.scope.round,
            what,
            times,
        )
    return subject
