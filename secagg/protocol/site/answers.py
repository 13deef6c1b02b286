"""What a site checks and answers in the steps that every scheme has: train, upload and sketch."""

from secagg.crypto.hashing import Bytes
from secagg.errors import PeerError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.admission import objection
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.schemes.interface import SitePart
from secagg.protocol.site import contribution
from secagg.protocol.site.contribution import Assignment
from secagg.protocol.site.round import SiteRound
from secagg.tensors import sketch


def announce(round_: SiteRound, digest: bytes, assignment: Assignment | None) -> say.Announcement:
    """Train, store the update, and return what the site says of its weight and size."""
    party, train = round_.party, round_.state.setup.train
    if digest != round_.state.setup.train_digest:
        raise PeerError(COORDINATOR, "sent a second, different train request in one round")
    if assignment is None or assignment.digest != train.model:
        raise PeerError(COORDINATOR, "sent a model other than the one that it signed")
    if assignment.tally != train.tally:
        raise PeerError(COORDINATOR, "called an update a tally, or a tally an update")
    unpaired = sorted(party.plan.partners(party.name, train.cohort) - round_.session.links.keys())
    said = contribution.announce(party, round_.store, train, digest, assignment, unpaired)
    round_.change(announcement=said.digest)
    return said


def upload(
    round_: SiteRound, scheme: SitePart, request: say.Announcements
) -> tuple[say.Upload, Bytes]:
    """Verify the cohort's announcements. Return the upload statement and the hidden update."""
    own = request.announcements.get(round_.site)
    if own is None or own.digest != round_.state.announcement:
        raise PeerError(COORDINATOR, "left this site's announcement out of the cohort")
    setup = round_.session.settle(round_.party, round_.state.setup, request.announcements)
    round_.change(setup=setup)
    scheme.take_key(request.key)
    # The limits are checked again on the accepted set, but the sketch leaves before that.
    if found := objection(round_.terms, round_.terms.cohort):
        raise PeerError(COORDINATOR, f"put {found[0]} in the cohort, but {found[1]}")
    hidden, fields = scheme.hide()
    round_.change(upload=hidden.digest)
    said = round_.say(say.Upload, context=round_.terms.context, hidden=hidden.digest, **fields)
    return said, hidden.value


def report_sketch(round_: SiteRound, draw: say.Draw, digest: bytes) -> say.SketchReport:
    """Return the sketch of the update, under the map that the nonce and all uploads fix."""
    plan, context = round_.party.plan, round_.terms.context
    if not plan.filtered:
        raise PeerError(COORDINATOR, "asked for a sketch, but the plan has no filter")
    commitment = derivations.nonce_commitment(round_.scope, draw.nonce)
    if commitment != round_.state.setup.train.commitment:
        raise PeerError(COORDINATOR, "sent a nonce other than the one that it committed to")
    round_.require_own_upload(draw.uploads)
    seed = derivations.sketch_seed(context, draw.nonce, draw.uploads)
    values = sketch.to_bytes(sketch.sketch(seed, round_.encoded(floats_only=True)))
    round_.change(drawn_uploads=draw.uploads, sketch_seed=seed)
    sent = JUDGES[plan.judge].wrap(round_, "sketch", values)
    return round_.say(say.SketchReport, context=context, draw=digest, sketch=sent)
