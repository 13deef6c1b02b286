"""Under CKKS, the tags keep the referee from changing the sum, and tell nobody anything."""

import numpy as np
import pytest

from secagg import provision
from secagg.crypto.checksum import PRIME, Tag
from secagg.crypto.hashing import digest
from secagg.enrolment import provisioning
from secagg.errors import PeerError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.plan import REFEREE
from secagg.protocol.reasons import Cause
from tests.simulator import Simulator, read


def altered(federation, change):
    def resign(packet):
        total = change(np.frombuffer(packet.bulk, np.int32).copy()).tobytes()
        signed_for = derivations.bulk_digest(federation.ledger.terms.context, REFEREE, total)
        return federation.packet("open", read(say.Opened, packet).replace(sum=signed_for), total)

    return federation.tamper(REFEREE, "open", resign).begin().finish()


def one_more(total):
    total[7] += 1
    return total


@pytest.mark.parametrize("rule", ["none", "norm"])
@pytest.mark.parametrize("change", [one_more, lambda total: total // 2], ids=["a step", "halved"])
def test_a_referee_that_alters_the_sum_is_caught_and_nobody_is_named(rule, change):
    outcome = altered(Simulator(rule=rule, scheme="ckks"), change)
    assert outcome.average is None and "the referee altered it" in outcome.failure
    assert outcome.excluded == {}


def test_a_plan_from_before_the_tags_keeps_its_meaning(tmp_path, monkeypatch):
    assert altered(Simulator(scheme="ckks", tagged=None), one_more).average.change["x"][0] == 3
    draft = provisioning.draft_plan
    with monkeypatch.context() as patch:
        patch.setattr(provisioning, "draft_plan", lambda *a, **k: draft(*a, **k, tagged=None))
        signed = (provision(tmp_path, 3, "ckks") / "plan.json").read_bytes()
    assert b"tagged" not in signed
    assert (provision(tmp_path, 3, "ckks") / "plan.json").read_bytes() == signed


def test_the_referee_sees_neither_the_seed_nor_a_tag():
    federation = Simulator(rule="norm", scheme="ckks")
    federation.begin().finish()
    tags = [bytes(reply.bulk[-8:]) for _, reply in federation.received if reply.step == "upload"]
    sent = b"".join(r.message + bytes(r.bulk) for to, r in federation.sent if to == REFEREE)
    assert len(tags) == 5
    assert not any(secret in sent for secret in (*tags, federation.ledger.tag_seed))


def test_a_tag_says_nothing_of_its_update():
    values, tags = np.arange(70_000, dtype=np.int32) * 30_000, [Tag(bytes(32)) for _ in range(3)]
    pads = [list(tag.padded(np.array_split(values, n + 1)))[-1] for n, tag in enumerate(tags[:2])]
    tags[2].add(values)
    assert len({tag.value for tag in tags}) == 3
    for tag, pad in zip(tags, pads, strict=False):
        assert (tag.value - tags[2].value) % PRIME == sum(
            int(v) << 21 * n for n, v in enumerate(pad)
        )


@pytest.mark.parametrize("seed", [None, digest("another")])
def test_a_site_tags_only_under_the_seed_that_all_sites_get(seed):
    federation = Simulator(scheme="ckks").begin().run_until("upload")
    with pytest.raises(PeerError, match="had not committed to"):
        federation.ask(0, federation.forge(tag_seed=seed))


def test_a_site_with_false_tags_is_found_by_the_search():
    federation = Simulator(4, scheme="ckks").replace_upload(2, lambda bulk: bulk[:-8] + bytes(8))
    outcomes = (federation.begin().finish() for _ in range(200))
    out = next(s for o in outcomes for s, why in o.excluded.items() if why.cause is Cause.SUSPENDED)
    assert out == "site-2"
