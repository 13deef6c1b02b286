"""`secagg audit verify`, against an outsider's edits and a coordinator's rewriting."""

import base64
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from secagg import SecAggError
from secagg.audit import records
from secagg.audit.receipts import Receipt
from secagg.audit.records import Line
from secagg.config.loading import find_config, load_config
from secagg.crypto.signing import SigningKey, fingerprint
from secagg.experiments.runner import run_config
from secagg.identity.revocation import RevocationList
from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.derivations import context, model_digest, transcript
from secagg.protocol.policy import Limits
from secagg.protocol.wire import Packet, Signed
from secagg.reports.auditing import audit
from secagg.storage.model_file import model_bytes, sha256
from secagg.storage.party_folder import KeyFile, open_party
from tests.commands import secagg

SMALL = ["engine=inprocess", "sites=5", "rounds=2", "training.steps=2", "filter.rule=norm"]
OPENING, ROSTER, LAST_ROUND, CLOSING = 0, 2, 5, 7


@dataclass
class Run:
    out: Path
    federation: Path
    secrets: list

    @property
    def log(self):
        return self.out / "audit.jsonl"

    def lines(self):
        return self.log.read_bytes().splitlines(keepends=True)

    def records(self):
        return [Line.split(text.strip()).parse() for text in self.lines()]

    def key(self, name):
        place = name if name in ("coordinator", "referee") else f"sites/{name}"
        return open_party(self.federation / place)[0].key

    def resigned(self, kind, packed, **changes):
        said = kind.unpack(Signed.unpack(packed).body).replace(**changes)
        return said.sign(self.key(said.sender)).pack()

    def rewrite(self, changed):
        """As its coordinator could, with a sound chain and sound signatures."""
        head, text = "0" * 64, b""
        for record in changed:
            if isinstance(record, records.ClosingRecord) and not record.acknowledgements:
                ending = {"log": bytes.fromhex(head), "model": bytes.fromhex(record.model)}
                rounds = sum(each.kind == "round" for each in changed)
                ending |= {"rounds": rounds, "file": bytes.fromhex(record.sha256)}
                record = edited(record, leave=self.resigned(say.Leave, record.leave, **ending))
            line = Line.sign(edited(record, previous=head), self.key("coordinator"))
            head, text = line.digest.hex(), text + line.text
        self.log.write_bytes(text)

    def change(self, index, **changes):
        changed = self.records()
        changed[index] = edited(changed[index], **changes)
        self.rewrite(changed)

    def verify(self, **options):
        return "\n".join(audit(self.out, **options))

    def refused(self, cause, **options):
        with pytest.raises(SecAggError, match=cause):
            self.verify(**options)


def edited(record, **changes):
    return record.model_copy(update=changes)


def finished_run(folder, *overrides):
    out, secrets = folder / "out", []

    def keep(report):
        shutil.copytree(out / "secagg-state/federation", folder / "keys", dirs_exist_ok=True)
        ledger = Ledger(*open_party(folder / "keys/coordinator"))
        secrets.append(ledger.state.nonce)
        reports = ledger.replies(say.SketchReport).values()
        secrets.extend((said.sketch or said.dealt.proof)[:48] for said in reports)
        secrets.extend(
            s for said in ledger.replies(say.Seeds).values() for s in said.seeds.values()
        )

    run_config(load_config(find_config("quickstart"), [*SMALL, *overrides]), out, keep)
    return Run(out, folder / "keys", secrets)


@pytest.fixture(scope="module", params=["mask", "mk-ckks"])
def masked(tmp_path_factory, request):
    return finished_run(tmp_path_factory.mktemp("masked"), f"aggregation.scheme={request.param}")


@pytest.fixture
def run(masked, tmp_path):
    return Run(shutil.copytree(masked.out, tmp_path / "out"), masked.federation, masked.secrets)


def test_an_auditor_learns_who_contributed_who_was_excluded_and_the_chain_of_models(run):
    shown = secagg(f"audit verify {run.out} --receipts {run.out}/receipts")
    models = [each.model[:12] for each in run.records() if each.kind == "model"]
    for number in (1, 2):
        assert f"(training {number}), on model {models[number - 1]}: site-0 25%, site-1" in shown
    assert shown.count("excluded site-4: update ") == 2
    assert shown.count("5 receipts agree") == 5
    assert f"ending with model {models[2]}" in shown
    assert json.loads((run.out / "summary.json").read_text())["model_sha256"] in shown


def test_the_log_holds_joint_signatures_and_no_macs(run):
    signed = list(map(Signed.unpack, run.records()[LAST_ROUND].announcements.values()))
    assert all(each.joint for each in signed)
    assert not any(each.macs for each in signed)


def test_the_log_is_json_and_holds_no_nonce_sketch_or_seed(run):
    def decoded(value):
        if isinstance(value, dict):
            return b"".join(map(decoded, value.values()))
        return value if isinstance(value, bytes) else b""

    assert [json.loads(line)["record"]["format"] for line in run.lines()] == [1] * 8
    binary = b"".join(decoded(record.model_dump()) for record in run.records())
    text = run.log.read_bytes()
    assert len(run.secrets) > 20
    for secret in (*run.secrets, run.key("coordinator").raw):
        spellings = (secret.hex().encode(), base64.urlsafe_b64encode(secret)[:40])
        assert secret not in binary and not any(each in text for each in spellings)
    verdict = say.Verdict.unpack(Signed.unpack(run.records()[LAST_ROUND].verdict).body)
    assert verdict.sketch_sum is None  # under a jury, not even its digest


def flipped(line, at):
    return line[:at] + (b"B" if line[at : at + 1] == b"A" else b"A") + line[at:][1:]


EDITS = {
    "changed": lambda lines, i: [
        *lines[:i],
        flipped(lines[i], len(lines[i]) // 3),
        *lines[i + 1 :],
    ],
    "respelt": lambda lines, i: [*lines[:i], lines[i][:-6] + b'B=="}\n', *lines[i + 1 :]],
    "dropped": lambda lines, i: lines[:i] + lines[i + 1 :],
    "repeated": lambda lines, i: lines[: i + 1] + lines[i:],
    "moved": lambda lines, i: (
        [*lines[: i - 1], lines[i], lines[i - 1], *lines[i + 1 :]] if i else lines[1:] + lines[:1]
    ),
    "cut inside": lambda lines, i: [*lines[:i], lines[i][:-40]],
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_of_any_record_is_named(run, edit):
    lines = run.lines()
    for index in range(len(lines)):
        run.log.write_bytes(b"".join(EDITS[edit](lines, index)))
        named = {"repeated": index + 2, "moved": max(index, 1)}.get(edit, index + 1)
        last = (edit, index) == ("dropped", CLOSING)
        run.refused("no closing record after record 7" if last else f"^record {named} of ")


def test_a_log_without_its_tail_says_how_far_it_holds(run):
    run.log.write_bytes(b"".join(run.lines()[:5]))
    run.refused(
        "unfinished, or the log was cut off; it holds through round 1",
        receipts=[run.out / "receipts"],
    )
    run.log.write_bytes(b"")
    run.refused("is empty")


def test_a_log_that_a_mail_program_saved_still_holds(run):
    before = run.verify()
    run.log.write_bytes(b"\xef\xbb\xbf" + run.log.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert run.verify() == before


def test_another_model_is_refused_even_if_the_coordinator_gives_its_hash(run):
    path = run.out / "model.safetensors"
    other = model_bytes({name: np.zeros_like(values) for name, values in load_file(path).items()})
    path.write_bytes(other)
    run.refused("is not the model that record 8 closes")
    run.change(CLOSING, sha256=sha256(other))
    run.refused("record 8 .* or of another file")
    run.change(CLOSING, acknowledgements={})
    run.refused("is not the model that record 8 closes")
    run.change(CLOSING, model=model_digest(load_file(path)).hex())
    run.refused("record 8 .* with another model")


def test_trust_pins_every_root(run):
    roots = json.loads(run.records()[OPENING].plan)["roots"]
    bulletin = str(run.federation / "roots/site-0/bulletin.json")
    others = [root.upper() for name, root in roots.items() if name != "site-0"]
    assert "all pinned" in run.verify(trust=[bulletin, *others])
    run.refused("root for site-0 is not among those given", trust=others)
    run.refused("expected a root's whole fingerprint", trust=[others[0][:16]])


def without(mapping, *names):
    return {name: value for name, value in mapping.items() if name not in names}


def with_verdict(run, last, **changes):
    return {"verdict": run.resigned(say.Verdict, last.verdict, **changes)} | {
        key: value for key, value in changes.items() if key == "accepted"
    }


FOUR = ("site-0", "site-1", "site-2", "site-3")
REWRITES = {
    "accepts other sites": lambda run, last: {"accepted": FOUR[:3]},
    "site-0 did not confirm its verdict": lambda run, last: with_verdict(
        run, last, accepted=FOUR[:3]
    ),
    "not of enough of the sites": lambda run, last: with_verdict(run, last, accepted=FOUR[:2]),
    "rejects a site that it accepts": lambda run, last: with_verdict(
        run, last, rejected={"site-0": "poison"}
    ),
    "on another round": lambda run, last: {"announcements": without(last.announcements, "site-4")},
    "3 of the 4 confirmations": lambda run, last: {
        "confirmations": without(last.confirmations, *FOUR[:2])
    },
    "Confirmation of site-0 is bad": lambda run, last: {
        "confirmations": last.confirmations | {"site-0": last.confirmations["site-1"]}
    },
    "ghost, who is not on the roster": lambda run, last: {"announcements": {"ghost": b""}},
    "answers another train request": lambda run, last: {
        "train": run.resigned(say.Train, last.train, commitment=bytes(32))
    },
    "another log or roster": lambda run, last: {
        "train": run.resigned(say.Train, last.train, roster=bytes(32))
    },
    "another model than the log's": lambda run, last: {"settings": "0" * 64},
    "neither void nor completed": lambda run, last: {"failure": "both"},
    "is round 3, after round 1": lambda run, last: {"round": 3},
    "no sum was opened": lambda run, last: {"failure": "it was void", "accepted": ()},
}


@pytest.mark.parametrize("cause", REWRITES)
def test_the_coordinator_cannot_rewrite_a_round(run, cause):
    run.change(LAST_ROUND, **REWRITES[cause](run, run.records()[LAST_ROUND]))
    run.refused(f"record [67] .*{cause}")


def test_the_sites_of_a_later_round_have_signed_for_all_that_came_before(run):
    run.change(3, excluded={"site-4": "a kinder reason"})
    run.refused("record 6 .* shown another log")


def test_a_quorum_cannot_vouch_for_a_sum_that_broke_a_sites_policy(run):
    last = run.records()[LAST_ROUND]
    strict = run.resigned(
        say.Announcement, last.announcements["site-0"], limits=Limits(min_sites=5)
    )
    announcements = last.announcements | {"site-0": strict}
    digests = {site: Signed.unpack(each).digest for site, each in announcements.items()}
    party = open_party(run.federation / "coordinator")[0]
    shared = context(party.plan_digest, Signed.unpack(last.train).digest, b"", digests)
    verdict = run.resigned(say.Verdict, last.verdict, context=shared)
    agreed = transcript(shared, Signed.unpack(verdict).digest)
    signed = {
        s: run.resigned(say.Confirmation, c, transcript=agreed)
        for s, c in last.confirmations.items()
    }
    run.change(LAST_ROUND, announcements=announcements, verdict=verdict, confirmations=signed)
    run.refused("accepts site-0, but its policy needs 5 sites")


def test_the_coordinator_cannot_rewrite_the_opening(run):
    first, other = run.records()[OPENING], SigningKey.generate().public.raw
    for changes, cause in (
        ({"plan": first.plan.replace('"colluders": 1', '"colluders": 0')}, "is not signed by"),
        ({"roots": first.roots | {"site-0": other}}, "not the one that the plan names"),
        (
            {"token": open_party(run.federation / "sites/site-0")[0].token},
            "coordinator's name, but",
        ),
    ):
        run.rewrite([edited(first, **changes)])
        run.refused(f"record 1 .*{cause}")
    run.rewrite([first, first])
    run.refused("record 2 .* a second time")


@pytest.mark.parametrize("name", ["site-1", "coordinator"])
def test_a_roster_cannot_hold_a_key_that_it_shows_to_be_revoked(run, name):
    packed = run.records()[ROSTER].roster
    lists = say.Roster.unpack(Signed.unpack(packed).body).revocations
    root = KeyFile.load(run.federation / f"roots/{name}/root-key.json")[1]
    revoked = RevocationList.issue(root, name, 99, 0, [fingerprint(run.key(name).public.raw)])
    run.change(
        ROSTER, roster=run.resigned(say.Roster, packed, revocations=lists | {name: revoked.signed})
    )
    run.refused("record 3 .* was revoked")


def test_a_roster_cannot_be_replayed_or_name_a_stranger(run):
    kept = run.records()
    run.rewrite([*kept[: ROSTER + 1], kept[ROSTER]])
    run.refused("record 4 .* no newer")
    run.change(
        ROSTER,
        roster=run.resigned(
            say.Roster, kept[ROSTER].roster, joins={"ghost": Signed.unpack(kept[ROSTER].roster)}
        ),
    )
    run.refused("ghost, who is not in the plan")


def test_nothing_follows_the_closing_and_no_site_signed_for_another(run):
    kept = run.records()
    run.rewrite([*kept, kept[CLOSING]])
    run.refused("record 9 .* after the closing")
    answer = run.resigned(
        say.Acknowledgement, kept[CLOSING].acknowledgements["site-0"], request=bytes(32)
    )
    run.change(CLOSING, acknowledgements={"site-0": answer})
    run.refused("site-0 acknowledged another ending")


@pytest.mark.parametrize(("words", "whole"), [(3, False), (4, True)])
def test_a_log_is_called_whole_only_if_the_silent_sites_could_not_form_a_sum(run, words, whole):
    given = run.records()[CLOSING].acknowledgements
    run.change(CLOSING, acknowledgements={f"site-{i}": given[f"site-{i}"] for i in range(words)})
    assert ("the log is whole" in run.verify()) == whole
    assert f"no closing word from site-{words}" in run.verify()


def test_receipts_show_a_coordinator_that_left_out_its_last_round(run):
    kept = run.records()
    path = run.out / "model.safetensors"
    path.write_bytes(other := model_bytes({"x": np.zeros(1)}))
    model = model_digest(load_file(path)).hex()
    closing = edited(kept[CLOSING], model=model, sha256=sha256(other), acknowledgements={})
    run.rewrite([*kept[:4], edited(kept[4], model=model), closing])
    shown = run.verify()
    assert "0 of 5 sites signed for that ending" in shown
    assert "the log is whole" not in shown
    assert "WARNING: there is no closing word from site-0, site-1, site-2" in shown
    run.refused(
        "took part in round 2, and the log ends at round 1", receipts=[run.out / "receipts"]
    )


def test_receipts_show_a_coordinator_that_told_one_site_another_story(run):
    last, kept = run.records()[LAST_ROUND], run.out / "receipts/site-3.jsonl"
    other = run.resigned(say.Verdict, last.verdict, accepted=FOUR[1:])
    with kept.open("ab") as file:
        file.write(Receipt.line(Packet("confirm", 2, other)))
    run.refused(r"site-3.jsonl contradicts .* another signed verdict in round 2", receipts=[kept])


def test_a_site_cannot_frame_the_coordinator_with_a_receipt_of_its_own_making(run):
    kept = run.out / "receipts/site-3.jsonl"
    said = say.Train.unpack(Signed.unpack(run.records()[LAST_ROUND].train).body)
    forged = Receipt.line(
        Packet("train", 2, said.replace(log=bytes(32)).sign(run.key("site-3")).pack())
    )
    kept.write_bytes(kept.read_bytes() + forged + b'{"cut short')
    assert "1 are not of this run; 1 lines cannot be read" in run.verify(receipts=[kept])
    kept.write_bytes(forged)
    run.refused("holds no receipt of this run", receipts=[kept])


def test_a_folder_with_no_receipts_is_not_taken_for_agreement(run):
    (run.out / "empty").mkdir()
    with pytest.raises(SecAggError, match="holds no receipts"):
        run.verify(receipts=[run.out / "empty"])


def test_under_ckks_the_referee_vouches_for_each_sum(tmp_path):
    run = finished_run(tmp_path, "aggregation.scheme=ckks", "model.hidden=[]")
    assert run.verify(receipts=[run.out / "receipts"]).count("excluded site-4: update") == 2
    run.change(
        LAST_ROUND, opened=run.resigned(say.Opened, run.records()[LAST_ROUND].opened, sum=None)
    )
    run.refused("the referee did not open its sum")


def test_the_log_names_a_liar_with_the_hash_of_the_evidence(tmp_path):
    run = finished_run(tmp_path, "attack.name=false-sketch")
    (evidence,) = run.out.glob("evidence/*/statements")
    shown = run.verify()
    assert "void, the coordinator says: the opened sum does not match" in shown
    assert f"evidence against site-4 has the hash {sha256(evidence.read_bytes())}" in shown


def test_a_log_with_no_training_is_refused_and_a_hidden_sum_is_shown(run):
    kept = run.records()
    closing = edited(kept[CLOSING], model=kept[1].model, acknowledgements={})
    run.rewrite([*kept[:3], edited(kept[3], accepted=(), failure="too few"), closing])
    shown = []
    with pytest.raises(SecAggError, match="no round of training was completed"):
        shown.extend(audit(run.out))
    assert shown[-2:][0].endswith("site-3 may have been opened all the same")
