"""All that the coordinator and its colluders can derive, and whether that breaks a promise.

The tracker knows none of the rules by which a party decides to answer. It derives every secret that
the replies and the colluders' own stores give, and eliminates the masks that stay unknown.
"""

import itertools
import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from secagg.crypto import field, multi_key, shamir
from secagg.crypto.hashing import SEED_BYTES
from secagg.crypto.masks import WORD, Masker
from secagg.crypto.sealing import decrypt
from secagg.errors import VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.judges.jury import envelope
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.site.machine import latest_progress
from secagg.protocol.steps import Step
from secagg.protocol.wire import Signed
from secagg.tensors import sketch
from secagg.tensors.layout import spans
from tests.search.federation import TENSORS

_DWARFED = 256  # a part this many times smaller than another does not hide it


class Hole(AssertionError):
    """The attacker has derived something that docs/security.md says it cannot."""


@dataclass(frozen=True, eq=False)
class Secret:
    """A site's update as it hid it in one upload, or its sketch as it dealt it to one jury."""

    kind: str
    said: object
    bulk: bytes
    truth: object

    @property
    def update(self):
        return self.said.sender, self.said.scope

    def __repr__(self):
        return f"{self.said.sender}'s {self.kind} in round {self.said.round}"


class Tracker:
    """Takes each reply with `learn`. `check` raises a Hole if a promise is broken."""

    def __init__(self, federation, counts):
        self._federation, self._counts = federation, counts
        self._honest, plan = set(federation.honest), federation.plan
        self._fewest = plan.min_sites - plan.colluders
        self._pair_secrets = defaultdict(set)  # of both kinds, by the two sites
        self._pair_keys = {}  # public, by run and the two sites
        self._juror_seeds = defaultdict(set)  # by run and juror, whichever dealer they are for
        self._seeds, self._pads = set(), defaultdict(set)
        self._shares = defaultdict(dict)  # by upload and seed, then by the holder's number
        self._uploads, self._dealings, self._sums = {}, {}, []
        self._cases, self._locks, self._points = {}, {}, defaultdict(list)
        self._opened = defaultdict(set)
        self._tried, self._counted, self._news = set(), set(), set()
        self.pool()

    def pool(self):
        """Take what the colluders hold since the latest enrolment."""
        federation = self._federation
        for site in federation.colluders:
            session = federation.session(site)
            for dealer in session.juror_keys:
                self._juror_seeds[session.run, site].add(session.juror_seed(site, dealer))
            for juror, seed in session.juror_seeds.items():
                self._juror_seeds[session.run, juror].add(seed)
            for peer, link in session.links.items():
                self._pair_secrets[frozenset((site, peer))] |= {link.secret, link.share_secret}
        for site, halves in federation.halves.items():
            for peer, signed in halves.items():
                self._pair_keys[federation.run, site, peer] = say.Half.unpack(signed.body).keys

    def learn(self, request, name, reply):
        self._counts["requests"] += 1
        if reply is None:
            self._note_unanswered(request, name)
            return
        self._counts["answers"] += 1
        self._news.add((said := reply.said).scope)
        match said:
            case say.Announcement() if reply.early_upload:
                self._keep_upload(reply.early_upload, "early upload")
            case say.Upload():
                self._keep_upload(reply, "upload")
            case say.SketchReport() if said.dealt:
                dealing = Secret("sketch", said, reply.bulk, reply.truth)
                self._dealings.setdefault(said.digest, dealing)
            case say.SketchReport() if self._federation.plan.judge != COORDINATOR:
                if len(said.sketch) == sketch.BYTES:
                    raise Hole(f"{name} sent its sketch in the clear")
            case say.Products():
                self._cases[name, said.scope] = request.case, request.reports.keys() - said.shown
                self._juror_seeds[said.run, name].update(said.shown.values())
                self._keep_locked(reply, said.locked)
            case say.Coordinate():
                self._keep_locked(reply, said.locked)
            case say.Confirmation() if reply.passenger:
                self._keep_locked(reply, say.Locked.unpack(reply.passenger))
            case say.Seeds():
                self._take_seeds(said)
            case say.Shares():
                self._take_shares(request, said)
            case say.Claims():
                self._take_claims(said)
            case say.Disclosure():
                for peer, (own, its) in said.halves.items():
                    keys = self._pair_keys[said.run, name, peer]
                    secret = derivations.pair_secret(keys, {name: own, peer: its})
                    self._pair_secrets[frozenset((name, peer))].add(secret)
                    self._counts["pair secrets"] += 1
            case say.Opened() if said.sum:
                self._take_sum(said.scope, np.frombuffer(reply.bulk, WORD))

    def _note_unanswered(self, request, name):
        """A juror may have taken a case up just before its power was cut."""
        if isinstance(request, say.ProductsRequest):
            progress = latest_progress(self._federation.stores[name])
            if progress and progress.seat and progress.round == request.round:
                heard = progress.seat.case, set(progress.seat.held)
                self._cases.setdefault((name, request.scope), heard)

    def check(self):
        if not self._news:
            return
        self._open_locks()
        news, self._news = self._news, set()
        self._derive_seeds()
        uploads = [each for each in self._uploads.values() if each.said.sender in self._honest]
        # Uploads of different lengths can be combined over the words that all of them have.
        for size in {len(each.truth.plain) for each in uploads}:
            rows = [self._equation(each) for each in uploads if len(each.truth.plain) >= size]
            self._judge(derivable(rows + self._sums), "sums")
        for scope in news:
            self._judge(derivable(self._sketch_equations(scope)), "sums of sketches")

    def _keep_upload(self, reply, kind):
        upload = Secret(kind, reply.said, reply.bulk, reply.truth)
        self._uploads.setdefault(reply.bulk, upload)

    def _take_seeds(self, said):
        self._seeds.update(said.seeds.values())
        if said.total:
            self._take_total(said)

    def _equation(self, upload):
        """Return what an upload is a sum of, once the masks of known seeds are taken off."""
        if not upload.truth.masks:
            return {upload: 1, ("ciphertext", upload): 1}
        row = Counter({upload: 1})
        for mask in upload.truth.masks:
            row[mask.seed] += 0 if mask.seed in self._seeds else -1 if mask.subtract else 1
        return row

    def _judge(self, sums, what):
        """`sums` is in reduced form, so two share an update only if no other basis avoids that."""
        seen = {}
        # Two uploads of the very same values, summed with the same others, give nothing new.
        for key, row in {_values_in(row): row for row in sums}.items():
            hiding = self._hiding(row)
            if len(hiding) < self._fewest:
                raise Hole(f"a sum hides only {sorted(hiding)}: {_written(row)}")
            for secret in row:
                if (other := seen.setdefault(secret.update, row)) is not row:
                    raise Hole(f"{secret} is in two sums: {_written(other)}; {_written(row)}")
            if key not in self._counted:
                self._counted.add(key)
                self._counts[what] += 1
                if any(secret.kind == "early upload" for secret in row):
                    self._counts["sums of early uploads"] += 1

    def _hiding(self, row):
        """Return the sites that count in the stretch of a sum where the fewest do."""
        sites = {secret.said.sender for secret in row}
        if any(secret.kind == "sketch" for secret in row):
            return sites
        size = min(len(secret.truth.plain) for secret in row)
        whole = math.lcm(*(factor.denominator for factor in row.values()))
        parts = {s: int(by * whole) * s.truth.plain[:size].astype(int) for s, by in row.items()}
        if all(secret.truth.masks for secret in row):
            opened = self._opened_by_seeds({s: int(by * whole) for s, by in row.items()}, size)
            assert not np.any((opened - sum(parts.values())) % 2**32), "the tracker is wrong"
        edges = [0, *itertools.accumulate(TENSORS.values())]
        for start, stop in itertools.pairwise([*edges, *range(edges[-1] + 1, size + 1)]):
            peaks = {s.said.sender: np.abs(part[start:stop]).max() for s, part in parts.items()}
            large = {site for site, peak in peaks.items() if peak * _DWARFED > max(peaks.values())}
            sites = min(sites, large or sites, key=len)
        return sites

    def _opened_by_seeds(self, factors, size):
        if self._federation.plan.scheme == "mask":
            return sum(by * self._unmasked(upload)[:size] for upload, by in factors.items())
        (context,) = {upload.said.context for upload in factors}
        terms = [upload for upload, by in factors.items() for _ in range(by)]
        known = [
            mask for upload in terms for mask in upload.truth.masks if mask.seed in self._seeds
        ]
        key, public = multi_key.key_of(known), derivations.ring_seed(context)
        total = multi_key.add_up([each.bulk for each in terms], size)
        return multi_key.open_sum(key, public, total).astype(int)

    def _unmasked(self, upload):
        words = np.frombuffer(upload.bulk, WORD).copy()
        Masker(-mask for mask in upload.truth.masks if mask.seed in self._seeds).apply(words)
        return words.astype(int)

    def _derive_seeds(self):
        for upload in self._uploads.values():
            dealer, context = upload.said.sender, upload.said.context
            for number, (holder, bundle) in enumerate(upload.said.shares.items()):
                for secret in self._pair_secrets[frozenset((dealer, holder))]:
                    if dealer in self._honest and self._is_new(upload, secret):
                        self._seeds.add(derivations.pair_seed(secret, context))
                        key = derivations.shares_key(secret, context, dealer, holder)
                        if plain := _decrypted(key, bundle.sealed):
                            places = spans(len(plain), shamir.SHARE_BYTES)
                            self._hold(upload, number, [plain[span] for span in places])
        for place, shares in self._shares.items():
            if self._is_new(place, len(shares)):
                self._seeds.add(shamir.combine(shares))  # too few give a seed that nobody uses

    def _take_shares(self, request, said):
        for dealer, entries in said.shares.items():
            for upload in self._uploads.values():
                if upload.said.shares.get(said.sender) == request.shares[dealer]:
                    self._hold(upload, list(upload.said.shares).index(said.sender), entries)
                    self._counts["bundles of shares"] += 1

    def _hold(self, upload, number, entries):
        for index, entry in enumerate(entries):
            if len(entry) == shamir.SHARE_BYTES:
                self._shares[upload, index][number] = entry

    def _take_sum(self, scope, words):
        """Find which combination of the round's uploads a key's holder has decrypted."""
        uploads = [
            each
            for each in self._uploads.values()
            if each.said.scope == scope and len(each.truth.plain) == len(words)
        ]
        honest = [each for each in uploads if each.said.sender in self._honest]
        plain = np.array([each.truth.plain for each in uploads], float).T
        lengths = np.linalg.norm(plain, axis=0).clip(1)
        factors = np.linalg.lstsq(plain / lengths, words.astype(float))[0] / lengths
        self._sums.append(
            {each: round(by) for each, by in zip(uploads, factors, strict=True) if each in honest}
        )

    def _keep_locked(self, reply, locked):
        if self._is_new(locked.answer):
            self._locks[locked.answer] = reply.truth.locks[locked.answer], locked, reply.said
        for author, pad in locked.pads.items():
            self._pads[author, reply.said.sender].add(pad)

    def _open_locks(self):
        """Try every pad that is known for a share, whatever request it was published for."""
        for lock, locked, said in list(self._locks.values()):
            author, shares = said.sender, {}
            for holder, sealed in locked.shares.items():
                derived = (
                    derivations.lock_pad(secret, lock.step, lock.transcript, author, holder)
                    for secret in self._pair_secrets[frozenset((author, holder))]
                )
                for pad in (*self._pads[author, holder], *derived):
                    if share := _decrypted(pad, sealed):
                        shares[lock.members.index(holder)] = share
            if answer := _decrypted(shamir.combine(shares), locked.answer):
                del self._locks[locked.answer]
                self._counts["locks"] += 1
                self._news.add(said.scope)
                if lock.step == Step.UNMASK:
                    self._take_seeds(say.Seeds.unpack(Signed.unpack(answer).body))
                else:
                    self._take_jurors_answer(lock, said)

    def _take_jurors_answer(self, lock, said):
        """A sketch has blinds for one request's products, and may show one of its numbers."""
        held = self._cases[said.sender, said.scope][1]
        dealt = [each for each in self._dealings.values() if each.said.scope == said.scope]
        dealt = [each for each in dealt if each.said.sender in self._honest & held]
        if len({each.said.draw for each in dealt}) > 1:
            raise Hole(f"{said.sender} multiplied sketches under different maps")
        for sketch_ in dealt:
            self._opened[lock.step, sketch_].add(lock.transcript)
            if len(self._opened[lock.step, sketch_]) > 1:
                raise Hole(f"answers to two {lock.step} requests about {sketch_} have opened")

    def _take_claims(self, said):
        """Readable claims about all numbers give away the sketch, with the upload's."""
        if self._federation.plan.judge != COORDINATOR and said.hashes:
            first = said.claims[: len(said.claims) // len(said.hashes)]
            readable = derivations.claim_hash(said.transcript, first) in said.hashes.values()
            if readable and len(first) > WORD.itemsize + SEED_BYTES:
                raise Hole(f"{said.sender}'s claims give away its sketch")

    def _take_total(self, said):
        """Find which dealers' shares a juror has added up."""
        point = self._cases[said.sender, said.scope][0].jurors.index(said.sender) + 1
        dealt = [each for each in self._dealings.values() if each.said.scope == said.scope]
        shares = {each: _share(each, point) for each in dealt}
        (total,) = field.to_ints(field.from_bytes(said.total, -1)[:1])
        subsets = (each for n in range(len(dealt)) for each in itertools.combinations(dealt, n + 1))
        added = next(s for s in subsets if (sum(map(shares.get, s)) - total) % field.PRIME == 0)
        self._points[said.scope].append((point, added))

    def _sketch_equations(self, scope):
        """Each share is one equation in the coefficients of the honest dealers' polynomials."""
        points = list(self._points[scope])
        for dealing in (each for each in self._dealings.values() if each.said.scope == scope):
            points += [(point, [dealing]) for point in self._unsealed_points(dealing)]
        return [
            {
                (dealing, power) if power else dealing: point**power
                for dealing in added
                for power in range(len(dealing.truth.polynomials))
                if dealing.said.sender in self._honest
            }
            for point, added in points
        ]

    def _unsealed_points(self, dealing):
        """Return the points of the shares that open with a colluder's seed, or a shown one."""
        said, trial, points = dealing.said, dealing.truth.trial, self._points[dealing]
        for juror, enclosed in trial.from_dealer(said.sender, said.dealt, dealing.bulk).items():
            binding, is_sealed = trial.binding(said.sender, juror), juror in said.dealt.sealed_to
            for seed in self._juror_seeds[said.run, juror]:
                if self._is_new(dealing, juror, seed):
                    with suppress(VerificationError):
                        envelope.opened(seed, bytes(enclosed), binding, is_sealed=is_sealed)
                        points.append(trial.seat(juror) + 1)
        return points

    def _is_new(self, *attempt):
        is_new = attempt not in self._tried
        self._tried.add(attempt)
        return is_new


def derivable(equations):
    """Return the reduced basis of those combinations of the equations that hold only Secrets.

    An equation maps each unknown to its factor, and stands for a sum that the attacker knows.
    """
    pivots = {}
    for equation in equations:
        row = {unknown: Fraction(factor) for unknown, factor in equation.items() if factor}
        for pivot in [each for each in row if each in pivots]:
            row = _less(row, pivots[pivot], pivot)
        if row:
            pivot = min(row, key=lambda unknown: isinstance(unknown, Secret))
            row = {unknown: factor / row[pivot] for unknown, factor in row.items()}
            pivots = {key: _less(each, row, pivot) for key, each in pivots.items()} | {pivot: row}
    return [row for pivot, row in pivots.items() if isinstance(pivot, Secret)]


def _less(row, other, pivot):
    if pivot not in row:
        return row
    rest = {key: row.get(key, 0) - row[pivot] * other.get(key, 0) for key in {**row, **other}}
    return {unknown: factor for unknown, factor in rest.items() if factor}


def _values_in(row):
    return frozenset(
        (secret.update, secret if secret.kind == "sketch" else secret.truth.plain.tobytes(), by)
        for secret, by in row.items()
    )


def _share(dealing, point):
    coefficients = field.to_ints(dealing.truth.polynomials[:, 0])
    return sum(each * point**power for power, each in enumerate(coefficients))


def _decrypted(key, sealed):
    with suppress(VerificationError):
        return decrypt(key, sealed)
    return None


def _written(row):
    return " + ".join(f"{by} × {secret}" if by != 1 else str(secret) for secret, by in row.items())
