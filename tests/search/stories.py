"""The hostile coordinator. It tells stories: versions of a round, each a chain of requests.

A story's requests are made from the replies so far, as an honest coordinator makes them, but for
its twists. Two forks share the requests before the fork. Colluders go along with every story.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from secagg.crypto import ckks
from secagg.crypto.hashing import digest
from secagg.errors import VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.judges.jury.trial import Trial
from secagg.protocol.plan import COORDINATOR, REFEREE, SITES
from secagg.protocol.session import SESSION
from secagg.protocol.steps import REFEREE_STEPS, Step
from secagg.protocol.terms import Announced, RoundSetup, Terms
from secagg.protocol.wire import Packet, Scope, Signed
from secagg.tensors import sketch
from tests.search.federation import (
    OWN_METRIC,
    PLAIN,
    TENSORS,
    Persona,
    packet,
    statement_in,
    weight_of,
)

PERSONAS = {
    "a long update": Persona(size=2.0**27),
    "a giant update": Persona(size=2.0**32),
    "a heavy weight": Persona(weight=2.0**10),
    "no metric": Persona(has_metric=False),
    "unpaired": Persona(unpaired=("site-0",)),
}
LEAVE_OUT = "leave out"
_PROPOSALS = ("tiny weights", "coarse scales", "one site's metric")
# `train` may propose no terms, or only scales, or also invite early uploads. Those may then be
# replaced or stand, and the request that lets them stand may ride with the next.
WAYS = ("riding", "standing", "replaced", "scales", "long")
_INVITING, _EARLY = WAYS[:3], WAYS[:2]
# What a twist can do to each step's request. Any trick may leave sites out too.
TRICKS = {
    Step.KEY: (),
    Step.TRAIN: (LEAVE_OUT, "another model", "a tally", *_PROPOSALS),
    Step.UPLOAD: (LEAVE_OUT, "the other uploads", *PERSONAS),
    Step.SKETCH: (LEAVE_OUT, "reserves", "another nonce", "a colluder's other upload"),
    Step.JURY: (LEAVE_OUT, "another trend", "spoilt shares"),
    Step.JUDGE: (LEAVE_OUT, "another trend"),
    Step.CONFIRM: (LEAVE_OUT, "sites with no upload"),
    Step.UNMASK: ("another verdict",),
    Step.RECOVER: (),
    Step.OPEN: (LEAVE_OUT, "one site twice"),
    Step.BLAME: ("another number", "all numbers"),
    Step.REVEAL: ("another number",),
    Step.ARBITRATE: (),
    Step.DISPUTE: (),
}
_TAG_SEED = digest("tag seed")
_PLAYED_BY_COLLUDERS = (Step.TRAIN, Step.UPLOAD, Step.SKETCH)  # the rest they forge
_PERSONAL = (Step.RECOVER, Step.DISPUTE)  # in which each site gets a request of its own


def steps_of(setting):
    """Return the steps that a round can have in that setting, in order."""
    steps = {Step.TRAIN, Step.UPLOAD, *([Step.SKETCH] if setting.judge else [])}
    if setting.scheme == "ckks":
        steps |= {Step.KEY, Step.JUDGE, Step.OPEN}
    else:
        steps |= {Step.CONFIRM, Step.UNMASK, Step.RECOVER}
        steps |= {Step.BLAME, Step.DISPUTE} if setting.judge else set()
        steps |= {Step.JUDGE, Step.ARBITRATE} if setting.judge == REFEREE else set()
        steps |= {Step.JURY, Step.REVEAL} if setting.judge == SITES else set()
    return [step for step in TRICKS if step in steps]


@dataclass(frozen=True)
class Twist:
    """How one request departs from the honest one."""

    step: str
    trick: str = ""
    without: frozenset = frozenset()


@dataclass
class Exchange:
    """One request of a story, and the honest parties' replies to it."""

    request: Packet
    said: object
    bulks: dict = field(default_factory=dict)  # where each site gets its own
    replies: dict = field(default_factory=dict)
    rides: bool = False  # with the story's later requests, and is not sent alone

    def to(self, name):
        return replace(self.request, bulk=self.bulks.get(name, self.request.bulk))


@dataclass
class Story:
    """One version of a round. A greedy one first tries to pass off what other stories gave."""

    scope: Scope
    twists: dict
    greedy: bool
    way: str
    told: dict = field(default_factory=dict)  # by step, once somebody has answered

    def twist(self, step):
        return self.twists.get(step) or Twist(step)

    @property
    def persona(self):
        tricks = (twist.trick for twist in self.twists.values())
        return next((PERSONAS[trick] for trick in tricks if trick in PERSONAS), PLAIN)


class Untold(Exception):
    """The story lacks what this request is made from."""


class Coordinator:
    """Sends whatever the search chooses, and hands each reply to the tracker."""

    def __init__(self, federation, tracker):
        self.federation, self.tracker, self.plan = federation, tracker, federation.plan
        self.steps = steps_of(federation.setting)
        self.stories, self.sent, self.round = [], [], 0
        self._played = {}

    def begin(self, twists=(), greedy=False, way="riding", rounds_on=1):
        self.round = max(1, self.round + rounds_on)
        scope = Scope(self.federation.run, self.round)
        self.stories.append(Story(scope, {twist.step: twist for twist in twists}, greedy, way))
        return self.stories[-1]

    def fork(self, story, twist):
        """Return a story that is the same up to the twist's step."""
        told = {step: story.told[step] for step in self.before(twist.step) if step in story.told}
        twists = {**story.twists, twist.step: twist}
        self.stories.append(replace(story, twists=twists, told=told))
        return self.stories[-1]

    def before(self, step):
        return self.steps[: self.steps.index(step)]

    def tell(self, story, steps, audience):
        for step in steps:
            names = [REFEREE] if step in REFEREE_STEPS else sorted(audience)
            if step not in _PERSONAL:
                self._tell(story, step, names, step)
                continue
            for name in names:
                self._tell(story, step, [name], (step, name), name)

    def _tell(self, story, step, names, place, *recipient):
        refused = None
        for greedy in dict.fromkeys((story.greedy, False)):
            with suppress(Untold):
                if not (exchange := story.told.get(place)):
                    fields = getattr(self, f"_{step}")(story, story.twist(step), greedy, *recipient)
                    if fields == refused:
                        return
                    exchange, refused = self._exchange(story, step, fields), fields
                for name in names:
                    if name not in exchange.replies and not exchange.rides:
                        self.send(exchange, name)
                if exchange.replies or exchange.rides:
                    story.told[place] = exchange
                if place in story.told:
                    return

    def send(self, exchange, name):
        self.sent.append(exchange)
        reply = self.federation.ask(name, exchange.to(name))
        self.tracker.learn(exchange.said, name, reply)
        if reply:
            exchange.replies[name] = reply

    def close(self, scope, audience):
        request = self.federation.request(Step.CLOSE, scope)
        for name in sorted(audience):
            self.send(Exchange(request, statement_in(request)), name)

    def _exchange(self, story, step, fields):
        """The method named after a step gives its request's fields, or a signed statement."""
        if isinstance(fields, Signed):
            request, bulks = packet(step, story.scope, fields), {}
        else:
            own = {name: value for name, value in fields.items() if name != "bulks"}
            request = self.federation.request(step, story.scope, **own)
            bulks = fields.get("bulks", {})
        said, upload = statement_in(request), story.told.get(Step.UPLOAD)
        if upload and upload.rides:
            request = replace(request, passenger=upload.request.message)
        rides = step is Step.UPLOAD and story.way == "riding" and bool(said.early)
        return Exchange(request, said, bulks, rides=rides)

    def _asked(self, story, step):
        if step not in story.told:
            raise Untold
        return story.told[step]

    def _heard(self, story, step, greedy=False, without=()):
        """Return the replies to a story's step. Greed fills the gaps from the round's others."""
        others = [each for each in self.stories if greedy and each.scope == story.scope]
        replies = {}
        for exchange in (each.told[step] for each in (*others, story) if step in each.told):
            replies |= exchange.replies
        if step in _PLAYED_BY_COLLUDERS:
            replies |= self._colluders_replies(story, step)
        if step is Step.UPLOAD and self._asked(story, step).said.early:
            outside = () if greedy else self.plan.sites.keys() - self._cohort(story)
            announced = self._heard(story, Step.TRAIN, greedy, outside).items()
            replies = {site: own.early_upload for site, own in announced if own.early_upload}
        return {n: replies[n] for n in self.plan.members if n in replies and n not in without}

    def _colluders_replies(self, story, last):
        """Run each colluder's machine on this story alone, as if it had heard no other."""
        steps = _PLAYED_BY_COLLUDERS[: _PLAYED_BY_COLLUDERS.index(last) + 1]
        if not all(step in story.told for step in steps):
            return {}
        federation, replies = self.federation, {}
        for site in federation.colluders:
            store, key = None, (site, story.persona)
            for exchange in (story.told[step] for step in steps):
                key += (exchange.request.message,)
                if key not in self._played:
                    store = store.copy() if store else self._posing(site, story.persona)
                    reply = federation.ask(site, exchange.to(site), store, story.persona)
                    self.tracker.learn(exchange.said, site, reply)
                    self._played[key] = store, reply
                store, replies[site] = self._played[key]
        return {site: reply for site, reply in replies.items() if reply}

    def _posing(self, colluder, persona):
        store, session = self.federation.stores[colluder].copy(), self.federation.session(colluder)
        links = {peer: link for peer, link in session.links.items() if peer not in persona.unpaired}
        session.replace(links=links).save(store, SESSION)
        return store

    def _forged(self, story, kind, **fields):
        sign = self.federation.sign
        return {site: sign(site, kind, story.scope, fields) for site in self.federation.colluders}

    def _terms(self, story):
        train, upload = (self._asked(story, step).said for step in (Step.TRAIN, Step.UPLOAD))
        announced = {
            site: Announced(announcement=say.Announcement.unpack(each.body), digest=each.digest)
            for site, each in upload.announcements.items()
        }
        setup = RoundSetup(
            train=train,
            train_digest=train.digest,
            announced=announced,
            key=upload.key.digest if upload.key else b"",
            early=bool(upload.early),
        )
        return Terms(self.plan, self.federation.parties[COORDINATOR].plan_digest, setup)

    def _cohort(self, story):
        return self.plan.ordered(self._asked(story, Step.UPLOAD).said.announcements)

    def _uploads(self, story, greedy, without=()):
        if Step.SKETCH in story.told:
            return story.told[Step.SKETCH].said.uploads
        heard = self._heard(story, Step.UPLOAD, greedy, without)
        # A colluder whose own machine refuses to upload can still claim to have done so.
        claimed = {s: digest(s) for s in self.federation.colluders if s in self._cohort(story)}
        return claimed | {site: reply.said.hidden for site, reply in heard.items()}

    def _key(self, story, twist, greedy):
        return {}

    def _train(self, story, twist, greedy):
        return {
            "roster": self.federation.roster,
            "cohort": tuple(site for site in self.plan.sites if site not in twist.without),
            "model": digest("model", twist.trick),
            "tensors": tuple((name, (size,), "float64") for name, size in TENSORS.items()),
            "commitment": derivations.nonce_commitment(story.scope, digest("nonce")),
            "tally": twist.trick == "a tally",
            "log": digest("log"),
            "tag": derivations.tag_commitment(_TAG_SEED) if self.plan.tagged else None,
            "proposal": None if story.way == "long" else self._proposal(story, twist),
        }

    def _proposal(self, story, twist):
        """Return terms that suit the sites' updates, but for a trick."""
        metrics = ["loss", *[OWN_METRIC] * (twist.trick == "one site's metric")]
        scales = [22] if self.plan.filtered and twist.trick != "a tally" else [25] * len(TENSORS)
        if twist.trick == "coarse scales":
            scales = [-3] * len(scales)
        first, *others = (site for site in self.plan.sites if site not in twist.without)
        share = 2.0**-12 if twist.trick == "tiny weights" else 1
        weights = {first: weight_of(first)} | {site: share * weight_of(site) for site in others}
        return say.Proposal(
            scales=(*scales, *[25] * len(metrics)),
            metrics=dict.fromkeys(metrics),
            weights=weights if story.way in _INVITING else {},
        )

    def _upload(self, story, twist, greedy):
        heard, key = self._heard(story, Step.TRAIN, greedy, twist.without), None
        if Step.KEY in self.steps:
            key = self._asked(story, Step.KEY).replies[REFEREE].signed
        early = (story.way in _EARLY and not key) != (twist.trick == "the other uploads")
        return {
            "announcements": _signed(heard),
            "key": key,
            "early": early or None,
            "tag_seed": key and _TAG_SEED,
        }

    def _sketch(self, story, twist, greedy):
        uploads = self._uploads(story, greedy, twist.without)
        if twist.trick == "a colluder's other upload":
            uploads |= {s: digest("other") for s in self.federation.colluders if s in uploads}
        idle = tuple(site for site in self.plan.sites if site not in uploads)
        return {
            "nonce": digest("another nonce" if twist.trick == "another nonce" else "nonce"),
            "uploads": uploads,
            "reserves": idle if twist.trick == "reserves" else (),
        }

    def _jury(self, story, twist, greedy):
        train, draw = (self._asked(story, step).said for step in (Step.TRAIN, Step.SKETCH))
        trial = Trial.of(self._terms(story), train.roster, draw, draw.digest)
        heard = self._heard(story, Step.SKETCH, greedy, twist.without)
        spoilt = twist.trick == "spoilt shares"
        bulks = dict.fromkeys(trial.case.jurors, b"")
        for dealer, reply in heard.items():
            bulk = (np.frombuffer(reply.bulk, np.uint8) ^ spoilt).tobytes()
            with suppress(VerificationError):  # it was dealt to a jury of another size
                for juror, enclosed in trial.from_dealer(dealer, reply.said.dealt, bulk).items():
                    bulks[juror] += enclosed
        return {
            "case": trial.case,
            "reports": _signed(heard),
            "trend": sketch.to_bytes(np.full(sketch.SIZE, int(twist.trick == "another trend"))),
            "bulks": bulks,
        }

    def _judge(self, story, twist, greedy):
        return {
            "train": Signed.unpack(self._asked(story, Step.TRAIN).request.message),
            "announcements": self._asked(story, Step.UPLOAD).said.announcements,
            "early": story.told[Step.UPLOAD].said.early,
            "uploads": self._uploads(story, greedy, twist.without),
            "statements": _signed(self._heard(story, Step.UPLOAD, greedy)),
            "reports": _signed(self._heard(story, Step.SKETCH, greedy, twist.without)),
            "trend": (float(twist.trick == "another trend"),) * sketch.SIZE,
        }

    def _confirm(self, story, twist, greedy):
        if self.plan.referee and not twist.trick:  # with one, it signs in the referee's place
            return self._asked(story, Step.JUDGE).replies[REFEREE].signed
        uploads = self._uploads(story, greedy)
        if twist.trick == "sites with no upload":
            uploads = {site: digest(site) for site in self._cohort(story)} | uploads
        return {
            "context": self._terms(story).context,
            "uploads": uploads,
            "accepted": self.plan.ordered(uploads.keys() - twist.without),
            "rejected": {},
            "flagged": {},
            "sketch_sum": None,
        }

    def _transcript(self, story):
        return next(iter(self._asked(story, Step.CONFIRM).replies.values())).said.transcript

    def _unmask(self, story, twist, greedy):
        forged = self._forged(story, say.Confirmation, transcript=self._transcript(story))
        signed = forged | _signed(self._heard(story, Step.CONFIRM, greedy))
        confirm, cohort = story.told[Step.CONFIRM], self._terms(story).voters
        verdict = Signed.unpack(confirm.request.message) if self.plan.jury else None
        if verdict and twist.trick == "another verdict":
            accepted = tuple(s for s in confirm.said.accepted[1:] if s not in twist.without)
            key = self.federation.parties[COORDINATOR].key
            verdict = confirm.said.replace(accepted=accepted).sign(key)
        chosen = {site: each for site, each in signed.items() if greedy or site in cohort}
        return {"confirmations": chosen, "verdict": verdict}

    def _recover(self, story, twist, greedy, holder):
        accepted = self._asked(story, Step.CONFIRM).said.accepted
        heard = self._heard(story, Step.UPLOAD, greedy, twist.without)
        held = {site: reply.said.shares.get(holder) for site, reply in heard.items()}
        return {"shares": {s: own for s, own in held.items() if own and (greedy or s in accepted)}}

    def _open(self, story, twist, greedy):
        accepted = self._asked(story, Step.JUDGE).replies[REFEREE].said.accepted
        heard = self._heard(story, Step.UPLOAD, greedy, twist.without)
        addends = [reply.bulk[:-8] for site, reply in heard.items() if greedy or site in accepted]
        if not addends:
            raise Untold
        bulk = b"".join(ckks.add(addends + addends[: twist.trick == "one site twice"]))
        bound = derivations.bulk_digest(self._terms(story).context, COORDINATOR, bulk)
        return {"ciphertexts": bound, "bulk": bulk}

    def _blame(self, story, twist, greedy):
        whole = not self.plan.jury or twist.trick == "all numbers"
        return {"coordinate": None if whole else int(bool(twist.trick))}

    def _reveal(self, story, twist, greedy):
        return {"coordinate": int(bool(twist.trick))}

    def _arbitrate(self, story, twist, greedy):
        claims = _signed(self._heard(story, Step.BLAME, greedy, twist.without))
        return {"claims": claims, "residuals": dict.fromkeys(claims, bytes(4 * sketch.SIZE))}

    def _dispute(self, story, twist, greedy, site):
        """Colluders' claims conflict with the site's. Greed shows it honest sites' claims too."""
        if not (own := self._heard(story, Step.BLAME).get(site)):
            raise Untold
        same = {"transcript": own.said.transcript, "coordinate": own.said.coordinate}
        claims = self._forged(story, say.Claims, hashes={site: digest("a lie")}, claims=b"", **same)
        if greedy:
            claims |= _signed(self._heard(story, Step.BLAME, greedy, twist.without))
        return {"claims": {peer: each for peer, each in claims.items() if peer in own.said.hashes}}


def _signed(replies):
    return {name: reply.signed for name, reply in replies.items()}
