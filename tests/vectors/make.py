"""Write the vectors into the folder given. Run it with commit 278bcb7 installed, and no other.

The imports are those of that commit. Every key is a test key, made from a name.
"""

import base64
import hashlib
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import msgpack
import numpy as np
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from secagg import InMemoryFederation
from secagg.audit import records as audit
from secagg.audit.receipts import Receipt
from secagg.crypto import hashing, sealing, shamir
from secagg.crypto.checksum import Checksum
from secagg.crypto.masks import CHUNK, Mask, Masker
from secagg.crypto.signing import SigningKey, fingerprint
from secagg.federation.planning import plan_text
from secagg.federation.public_files import Bulletin, Listing, Request
from secagg.flower import records
from secagg.identity import issuer, tpm_appraiser
from secagg.identity.evidence import Evidence, hash_sources
from secagg.identity.revocation import RevocationList
from secagg.identity.tokens import Subject, issue_token, verify_token
from secagg.protocol import derivations, graph
from secagg.protocol import messages as say
from secagg.protocol.plan import PLAN_LABEL, Plan, plan_digest
from secagg.protocol.policy import Limits
from secagg.protocol.steps import MOVES
from secagg.protocol.wire import Packet, Scope, Signed
from secagg.tensors import compiled, fixed_point, halves, sketch
from secagg.training.checkpoint import Checkpoint


def some(name, size=32):
    return hashlib.shake_256(name.encode()).digest(size)


KEY = SigningKey(some("signing key", 64))
SCOPE = Scope(some("run", 24), 7)
NOW, DAY = 1_800_000_000, 86_400
SUBJECT = Subject("north", "site", "clinic")
AUDIENCE = f"urn:secagg:federation:{some('federation', 16).hex()}"
MODEL = {"weight": np.array([[0.5, -1.25], [3, 4]], "<f4"), "count": np.array(3, "<i8")}


def as_json(value):
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}
    data = bytes(value)
    return {"hex": data.hex()} if len(data) <= 128 else {"base64": base64.b64encode(data).decode()}


def by_site(what):
    return {"west": some(f"west's {what}"), "east": some(f"east's {what}")}  # not sorted


# Derivations


def traced(function, call, inputs, *, secret=None, tail=None):
    """Run the call, and note the label and the parts of the last thing that it framed."""
    with patch.object(hashing, "_pieces", wraps=hashing._pieces) as pieces:
        output = call(*inputs.values())
    label, parts = pieces.call_args.args
    more = {name: value for name, value in (("secret", secret), ("tail", tail)) if value}
    return {
        "label": label,
        "function": function,
        "inputs": inputs,
        **more,
        "parts": parts,
        "output": output,
    }


def hashed(call, **inputs):
    return traced("H", call, inputs)


def derived(call, **inputs):
    return traced("KDF", call, inputs, secret=inputs["secret"])


def plain_hash(label, **inputs):
    return hashed(lambda *parts: hashing.digest(label, *parts), **inputs)


def plain_kdf(label, **inputs):
    return derived(lambda secret, *parts: hashing.derive(secret, label, *parts), **inputs)


def settings(message_type, model, config, metrics):
    content = {
        "metrics": MetricRecord(metrics),
        "config": ConfigRecord(config),
        "arrays": records.array_record(model),
    }
    return records.brief_of(message_type, RecordDict(content)).settings


def software(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
        return bytes.fromhex(hash_sources([Path(folder)]).removeprefix("sha256:"))


def derivation_vectors():
    d, context, keys, secret = derivations, some("context"), some("keys"), some("secret")
    ends = {"dealer": "west", "holder": "east"}
    pair, share = by_site("half"), some("share", 33)
    vectors = [
        hashed(lambda key: bytes.fromhex(fingerprint(key)), key=some("key")),
        hashed(plan_digest, text=b"{}\n"),
        hashed(lambda body: Signed(body=body, signature=bytes(3373)).digest, body=b"a body"),
        hashed(d.pair_keys, run=SCOPE.run, public_keys=by_site("keys")),
        traced("frame", d.half_binding, {"keys": keys, "sender": "west", "recipient": "east"}),
        hashed(d.half_commitment, keys=keys, sender="west", half=some("half")),
        traced(
            "KDF", d.pair_secret, {"keys": keys, "halves": pair}, secret=pair["east"] + pair["west"]
        ),
        hashed(
            lambda run, round_, nonce: d.nonce_commitment(Scope(run, round_), nonce),
            run=SCOPE.run,
            round=12,
            nonce=some("nonce"),
        ),
        hashed(d.model_digest, model=MODEL),
        hashed(d.instructions, model=some("model"), settings=some("settings")),
        hashed(
            d.context,
            plan=some("plan"),
            train=some("train"),
            key=some("round key"),
            announcements=by_site("announcement"),
        ),
        hashed(d.ring_place, context=context, site="west"),
        derived(d.pair_seed, secret=secret, context=context),
        hashed(d.seed_commitment, context=context, dealer="west", other="east", seed=some("seed")),
        derived(d.shares_key, secret=secret, context=context, **ends),
        traced(
            "H",
            lambda *parts: d.share_hashes(*parts[:3], parts[3:])[0],
            {"context": context, **ends, "share": share},
            tail=share,
        ),
        hashed(d.shares_digest, hashes=[some("first"), some("second")]),
        traced(
            "H", d.bulk_digest, {"context": context, "sender": "west", "bulk": b"up"}, tail=b"up"
        ),
        hashed(d.checksum_seed, context=context),
        hashed(d.sketch_seed, context=context, nonce=some("nonce"), uploads=by_site("upload")),
        hashed(d.sketch_sum, context=context, sketch=some("sketch")),
        hashed(d.transcript, context=context, verdict=some("verdict")),
        hashed(d.claim_hash, transcript=some("transcript"), claim=some("claim")),
        hashed(
            settings,
            message_type="train",
            model=MODEL,
            config={"rate": 0.25, "epochs": 2},
            metrics={"loss": 1.5},
        ),
        hashed(records.settings_digest, config={"rate": 0.25, "name": "x", "fast": True}),
        hashed(software, files={"b.py": "b = 2\n", "a/c.c": "int c;\n", "notes.txt": "left out"}),
        hashed(lambda body: audit.Line(body, b"").digest, body=b"{}"),
        derived(tpm_appraiser._credential, secret=secret, offer=b"an offer"),
    ]
    inline = {
        "half key": plain_kdf("half", secret=secret, keys=keys),
        "second half": plain_kdf("second half", secret=secret, keys=keys),
        "greeting": plain_hash("greeting", token="a token", revocations=b"a signed list"),
        "challenge": plain_kdf("challenge", secret=secret, address="17"),
        "trend": plain_hash("trend", type="float32", name="x", size=100),
        "claim salt": plain_kdf("claim salt", secret=secret),
        "means": plain_hash("means", means="[0.5, -2.0]"),
        "checkpoint": plain_hash("checkpoint", header="{}", model=some("model")),
        "code": plain_hash(
            "code",
            count=1,
            import_string="a_rule:judge",
            **{
                name: f"sha256:{some(name).hex()}"
                for name in ("a_rule", "secagg", "secagg_clients")
            },
        ),
        "no model": plain_hash("no model"),
        "no settings": plain_hash("no settings"),
        "evidence": plain_hash(
            "evidence", nonce=some("nonce"), key=some("key"), subject=SUBJECT.uri, audience=AUDIENCE
        ),
        "offer": plain_hash("offer", offer=b"an offer"),
        "nonce": plain_kdf("nonce", secret=secret, binding=some("binding"), offer=some("offer")),
        "credential": plain_kdf(
            "credential", secret=secret, binding=some("binding"), offer=some("offer")
        ),
    }
    for what in ("sketch", "claims", "checksums"):
        inputs = {"what": what, "context": context, "site": "west"}
        inline[f"{what} for the referee"] = traced("frame", d.referee_binding, inputs)
    return {vector["label"]: vector for vector in vectors} | inline


# Statements


def statements():
    inner = Signed(body=b"an enclosed statement", signature=bytes(3373))
    enclosed, names = {"west": inner}, ("west", "east")
    shares = {"east": say.SealedShares(sealed=some("sealed", 94), digest=some("shares"))}

    def digests(*fields):
        return {name: some(name) for name in fields}

    greeting = {"token": "a token", "revocations": b"a list", **digests("plan", "challenge")}
    fields = {
        say.Hello: greeting,
        say.Join: {**greeting, "sealing_key": some("sealing key", 1216), "news": b"a newer list"},
        say.Roster: {"version": 3, "joins": enclosed, "revocations": {"north": b"a list"}},
        say.Half: {
            "recipient": "east",
            "sealed": some("sealed", 1200),
            **digests("keys", "commitment"),
        },
        say.Halves: {"halves": {}},
        say.Pair: {"roster": some("roster"), "halves": {}},
        say.Acknowledgement: digests("request"),
        say.Leave: {"rounds": 300, **digests("log", "model", "file")},
        say.KeyRequest: {},
        say.RoundKey: {"key": b"a public key"},
        say.Train: {
            "cohort": names,
            "tensors": (("w", (2, 3), "float32"), ("b", (3,), "float64"), ("n", (), "integer")),
            "tally": True,
            **digests("roster", "model", "commitment", "log"),
        },
        say.Announcement: {
            "weight": 120.0,
            "length": -3,
            "magnitudes": (-5, 2),
            "metrics": {
                "loss": say.Metric(size=None, magnitude=1),
                "counts": say.Metric(size=4, magnitude=9),
            },
            "limits": Limits(min_sites=3, max_share=0.5),
            "unpaired": ("east",),
            **digests("request", "settings"),
        },
        say.Announcements: {"announcements": {}, "key": inner},
        say.Upload: {
            "commitments": by_site("commitment"),
            "shares": shares,
            "checksums": b"sealed checksums",
            **digests("context", "hidden"),
        },
        say.Draw: {"nonce": some("nonce"), "uploads": by_site("upload")},
        say.SketchReport: {"sketch": b"a sketch", **digests("context", "draw")},
        say.Hearing: {
            "train": inner,
            "announcements": {},
            "uploads": by_site("upload"),
            "statements": {},
            "reports": {},
            "trend": tuple(index / 4 for index in range(-256, 256)),
        },
        say.Verdict: {
            "uploads": by_site("upload"),
            "accepted": ("west",),
            "rejected": {"east": "update 9× the median"},
            "flagged": {"east": "a flag"},
            **digests("context", "sketch_sum"),
        },
        say.Confirmation: digests("transcript"),
        say.Quorum: {"confirmations": {}},
        say.Seeds: {"seeds": by_site("seed")},
        say.Vanished: {"shares": shares},
        say.Shares: {"shares": {"east": (some("share", 33), some("hash"))}},
        say.Open: digests("ciphertexts"),
        say.Opened: digests("sum"),
        say.Close: {"notices": {"east": "in quarantine"}},
        say.Blame: {},
        say.Claims: {"hashes": by_site("claim"), "claims": b"claims", **digests("transcript")},
        say.Arbitration: {"claims": {}, "residuals": {"west": some("residual", 2048)}},
        say.Finding: {"liars": ("east",)},
        say.Dispute: {"claims": {}},
        say.Disclosure: {"halves": {"east": (some("own half"), some("other half"))}},
    }
    return {kind.__name__: kind.said(SCOPE, "west", **each) for kind, each in fields.items()}


def refused_statements(said, signed):
    def resigned(body, label="Acknowledgement"):
        return {"body": body, "signature": KEY.sign(label, body)}

    fields = said["Acknowledgement"].model_dump()
    # A repeated key leaves the statement as it was, so only its size is wrong.
    pairs = [("keys", bytes(1024)), *said["Half"].model_dump().items()]
    long = b"\x92\x01" + msgpack.Packer().pack_map_pairs(pairs)
    body = signed["Acknowledgement"].body
    cases = {
        "another label": {"like": "Blame", "label": "KeyRequest"},
        "another sender": {"sender": "east"},
        "another run": {"run": some("another run", 24)},
        "another round": {"round": 8},
        "an altered Ed25519 signature": {"flip": 0},
        "an altered ML-DSA signature": {"flip": 64},
        "an altered body": {"body": body[:-1] + bytes([body[-1] ^ 1])},
        "version 2": resigned(msgpack.packb((2, fields))),
        "an unknown field": resigned(msgpack.packb((1, {**fields, "more": 1}))),
        "a missing field": resigned(msgpack.packb((1, dict(list(fields.items())[:-1])))),
        "a short digest": resigned(msgpack.packb((1, {**fields, "request": bytes(31)}))),
        "text for a number": resigned(msgpack.packb((1, {**fields, "round": "7"}))),
        "bytes after the end": resigned(body + b"\0"),
        "too many bytes": {"like": "Half", **resigned(long, "Half")},
    }
    return {why: {"like": "Acknowledgement", **case} for why, case in cases.items()}


def statement_vectors():
    said = statements()
    signed = {label: statement.sign(KEY) for label, statement in said.items()}
    return {
        "receiver": {"sender": "west", "run": SCOPE.run, "round": SCOPE.round, "sites": 3},
        "steps": {
            step.value: [move.request.__name__, move.reply.__name__] for step, move in MOVES.items()
        },
        "statements": {
            label: {
                "fields": " ".join(type(said[label]).model_fields),
                "body": each.body,
                "digest": each.digest,
                "signature": each.signature,
            }
            for label, each in signed.items()
        },
        "envelope": {"of": "Blame", "packed": signed["Blame"].pack()},
        "refused": refused_statements(said, signed),
    }


# Credentials and signed files


def plan():
    return Plan.model_validate(
        {
            "federation": some("federation", 16).hex(),
            "coordinator": "north",
            "referee": "court",
            "sites": {
                name: {"organisation": "north", "weight": 10.0}
                for name in ("west", "east", "clinic")
            },
            "min_sites": 3,
            "filter": {"rule": "norm", "options": {"factor": 2.5}},
            "privacy": {"epsilon": 8.0, "delta": 1e-5, "clip": 1.0, "noise": 0.75},
            "evidence": {"north": ["software", "tpm"]},
            "roots": {"north": fingerprint(KEY.public.raw)},
            "experiment": {"rounds": 2},
        }
    )


def token_vectors():
    evidence = Evidence("software", f"sha256:{some('code').hex()}")
    token = issue_token(KEY, SUBJECT, KEY.public, AUDIENCE, evidence, now=NOW, lifetime=30 * DAY)
    verify_token(token, KEY.public, SUBJECT, AUDIENCE, NOW)
    return {
        "token": token,
        **vars(SUBJECT),
        "audience": AUDIENCE,
        **vars(evidence),
        "now": NOW,
        "expires": NOW + 30 * DAY,
        "refused": {
            "expired": {"now": NOW + 30 * DAY},
            "another audience": {"audience": "urn:secagg:federation:other"},
            "another name": {"name": "east"},
            "another role": {"role": "referee"},
            "another organisation": {"organisation": "south"},
            "another root": {"root": SigningKey(some("another key", 64)).public.raw},
            "the Ed25519 signature alone": {"signatures": [0]},
            "the Ed25519 signature twice": {"signatures": [0, 0]},
            "the ML-DSA signature twice": {"signatures": [1, 1]},
        },
    }


def issuer_vectors():
    applicant = issuer.Applicant(SUBJECT, KEY.public, AUDIENCE)
    echo = SimpleNamespace(challenge=lambda offer, secret: secret)
    key, stamp = some("issuer's key"), some("stamp", 16)
    with patch("secrets.token_bytes", side_effect=[key, stamp]):
        nonce, credential = issuer.Examiner().challenge(applicant, echo, b"an offer", NOW)
    binding = applicant.binding(nonce)
    return {
        "key": key,
        "random": stamp,
        "offer": b"an offer",
        "nonce": nonce,
        "credential": credential,
        "binding": binding,
        "evidence": b"some evidence",
        "signature": issuer.sign_evidence(KEY, binding, b"some evidence"),
    }


def written(write, name="file"):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, name))
        return Path(folder, name).read_bytes()


def credential_vectors():
    text = plan_text(plan())
    signature = KEY.sign(PLAN_LABEL, text)
    listed = {"organisation": "north", "version": 4, "expires": NOW + DAY}
    listed["keys"] = [fingerprint(b"a lost key")]
    revocations = RevocationList.issue(KEY, *listed.values()).signed
    request = Request(
        name="clinic",
        key=KEY.public.raw,
        role="site",
        root=fingerprint(KEY.public.raw),
        link=b"a node key",
        measurement="sha256:00",
    )
    bulletin = Bulletin(
        name="north",
        key=KEY.public.raw,
        days=30,
        members={"clinic": Listing(request=request, weight=10, token="a token")},
        revocations=revocations,
        issuer_certificate=b"a certificate",
        plan=text,
        plan_signature=signature,
    )
    return {
        "plan": {"text": text.decode(), "digest": plan_digest(text), "signature": signature},
        "token": token_vectors(),
        "revocations": {**listed, "revoked": b"a lost key", "signed": revocations},
        "issuer": issuer_vectors(),
        "request": written(lambda path: request.write_signed(KEY, path)).decode(),
        "bulletin": written(lambda path: bulletin.write_signed(KEY, path)).decode(),
    }


def record_vectors():
    def hexes(*fields):
        return {name: some(name).hex() for name in fields}

    common = {"time": NOW, **hexes("previous")}
    kinds = [
        audit.Opening(
            **common,
            run=SCOPE.run.hex(),
            plan="a plan",
            roots={"north": some("root")},
            signatures={"north": some("signature")},
            token="a token",
        ),
        audit.RosterRecord(**common, roster=some("roster")),
        audit.ModelRecord(**common, **hexes("model")),
        audit.RoundRecord(
            **common,
            **hexes("model", "settings", "evidence"),
            **{name: some(name) for name in ("train", "key", "verdict", "opened")},
            round=7,
            label="round 5",
            accepted=("west",),
            excluded={"east": "update 9× the median"},
            failure=None,
            liars={"east": "a lie"},
            announcements=by_site("announcement"),
            confirmations=by_site("confirmation"),
        ),
        audit.Closing(
            **common,
            **hexes("model", "sha256"),
            leave=some("leave"),
            acknowledgements=by_site("acknowledgement"),
        ),
    ]
    lines = {record.kind: audit.Line.sign(record, KEY) for record in kinds}
    checkpoint = written(
        lambda path: Checkpoint(MODEL).write(path.parent), "checkpoint.safetensors"
    )
    return {
        "audit": {
            kind: {"line": line.text.decode(), "digest": line.digest}
            for kind, line in lines.items()
        },
        "receipt": {
            "step": "confirm",
            "round": 7,
            "message": some("message"),
            "line": Receipt.line(Packet("confirm", 7, some("message"))).decode(),
        },
        "checkpoint": {"model": MODEL, "file": checkpoint},
    }


# Arithmetic


def words(count):
    return np.frombuffer(some("words", 4 * count), "<i4").copy()


def masked(start):
    total = words(8)
    Masker([Mask(some("added")), Mask(some("subtracted"), subtract=True)], start).apply(total)
    return total


def sketched(count, shift):
    both = []
    for kernels in (compiled.kernels, None):
        with patch.object(compiled, "kernels", kernels):
            both.append(sketch.sketch(some("seed"), sketch.chunks_of(words(count) >> shift)))
    assert compiled.kernels and np.array_equal(*both)
    return {"count": count, "shift": shift, "sketch": both[0], "length": sketch.length(both[0])}


def mean_vectors():
    """In float64, where the rounding shows, and with it each scale."""
    updates = [
        {"w": np.array([0.1, -0.7, 1 / 3]) + site / 70, "n": np.array([site]), "b": np.array(1e-4)}
        for site in range(3)
    ]
    weights = [10, 20, 25]
    means = {
        rule: InMemoryFederation(3, filter=rule).aggregate(updates, weights).mean
        for rule in ("none", "auto")
    }
    return {"updates": updates, "weights": weights, "by_filter": means}


def arithmetic_vectors():
    values = np.array([0, 0.125, 0.375, -0.625, 0.1, -7.3, 1e-9, 5e8, -5e8])
    pieces = [(values.astype("<f4"), 4.0), (values, 0.3), (np.array([5, -6], "<i8"), 16.0)]
    encoded = np.concatenate([chunk.copy() for chunk in fixed_point.encode(pieces)])
    short = [(np.linspace(-1, 1, 21).astype("<f4"), 1000.5), (np.array([0.3, -0.7, 1, -1]), 3e4)]
    packed = np.concatenate(list(halves.packed(short, some("dither"))))
    checksum = Checksum(some("seed"), 4096)
    with patch("secrets.randbelow", return_value=2**61 - 12345):
        checksums = [checksum(block) for block in checksum.blocks([words(5000)])]
    key = sealing.SealingKey(some("sealing key", 96))
    cohort = [f"site-{index}" for index in range(34)]
    ring = graph.harary(some("context"), cohort, graph.reach(34, 1))
    return {
        "masks": {
            "added": some("added"),
            "subtracted": some("subtracted"),
            "count": 8,
            "from_word": {start: masked(start) for start in (0, CHUNK)},
        },
        "ring": {
            "context": some("context"),
            "sites": 34,
            "colluders": 1,
            "neighbours_of_site_0": " ".join(sorted(ring["site-0"])),
        },
        "shamir": {
            "seed": some("seed"),
            "threshold": 3,
            "shares": shamir.split(some("seed"), 4, 3),
        },
        "checksum": {
            "seed": some("seed"),
            "slots": 4096,
            "count": 5000,
            "pad": 2**61 - 12345,
            "checksums": checksums,
        },
        "sketch": {"seed": some("seed"), "cases": [sketched(100, 20), sketched(CHUNK + 70, 0)]},
        "fixed_point": {
            "pieces": pieces,
            "words": encoded,
            "divisor": 12.0,
            "decoded": fixed_point.decode(encoded, 12.0, "<f4"),
            "scales": [
                {"total": total, "room": 2.0**30, "scale": fixed_point.fit_scale(total, 2.0**30)}
                for total in (0.0, 0.3, 1.0, 1e12)
            ],
        },
        "means": mean_vectors(),
        "sixteen_bits": {
            "pieces": short,
            "seed": some("dither"),
            "words": packed,
            "values": halves.unpacked(packed, 25),
        },
        "sealed": {
            "private": key.raw,
            "public": key.public,
            "info": b"a binding",
            "plain": b"a secret",
            "sealed": sealing.seal(key.public, b"a secret", b"a binding"),
        },
        "encrypted": {
            "key": some("key"),
            "plain": b"a secret",
            "sealed": sealing.encrypt(some("key"), b"a secret"),
        },
    }


def main(folder):
    key = {"private": KEY.raw, "public": KEY.public.raw, "fingerprint": fingerprint(KEY.public.raw)}
    files = {
        "key": key,
        "derivations": derivation_vectors(),
        "statements": statement_vectors(),
        "credentials": credential_vectors(),
        "records": record_vectors(),
        "arithmetic": arithmetic_vectors(),
    }
    for name, vectors in files.items():
        text = json.dumps(vectors, indent=1, default=as_json)
        (folder / f"{name}.json").write_text(f"{text}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
