"""Each labelled hash and key derivation gives what the released one gave."""

import ast
import json
from pathlib import Path

import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from safetensors import safe_open

import secagg
import secagg_clients
from secagg.audit.records import Line
from secagg.crypto.signing import SIGNATURE_BYTES, fingerprint
from secagg.data.census import Statistics
from secagg.engines.in_memory import _NO_MODEL
from secagg.enrolment.code_pins import code_hash
from secagg.enrolment.invitation import Anchor
from secagg.identity.evidence import hash_sources
from secagg.identity.tpm_appraiser import _credential
from secagg.protocol import derivations
from secagg.protocol.plan import plan_digest
from secagg.protocol.wire import Scope, Signed, salted
from secagg.runs.checkpoint import read_checkpoint
from secagg.training.site import limit_probing
from secagg.transports.flower import records
from secagg.transports.streams import passes
from tests.vectors.reference import DERIVATIONS, compute, load, released

ROOT = Path(__file__).parents[2]


def settings(message_type, model, config, metrics):
    content = {
        "metrics": MetricRecord(metrics),
        "config": ConfigRecord(config),
        "arrays": records.array_record(model),
    }
    return records.instructions_of(message_type, RecordDict(content)).settings


FUNCTIONS = {
    "fingerprint": lambda key: bytes.fromhex(fingerprint(key)),
    "plan": plan_digest,
    "statement": lambda body: Signed(body=body, signature=bytes(SIGNATURE_BYTES)).digest,
    "salted statement": salted,
    "statement mac": derivations.statement_mac,
    "pair keys": derivations.pair_keys,
    "half": derivations.half_binding,
    "half commitment": derivations.half_commitment,
    "pair secret": derivations.pair_secret,
    "nonce commitment": lambda run, n, nonce: derivations.nonce_commitment(Scope(run, n), nonce),
    "model": derivations.model_digest,
    "instructions": derivations.instructions,
    "context": derivations.context,
    "early context": derivations.early_context,
    "settled context": derivations.settled_context,
    "ring place": derivations.ring_place,
    "pair seed": derivations.pair_seed,
    "seed commitment": derivations.seed_commitment,
    "shares key": derivations.shares_key,
    "share": lambda *parts: derivations.share_hashes(*parts[:3], parts[3:])[0],
    "shares": derivations.shares_digest,
    "bulk": derivations.bulk_digest,
    "rest": derivations.rest_digest,
    "stream pass": passes.signed_bytes,
    "checksum seed": derivations.checksum_seed,
    "ring seed": derivations.ring_seed,
    "tag seed": derivations.tag_seed,
    "tag commitment": derivations.tag_commitment,
    "sketch for the referee": derivations.referee_binding,
    "sketch seed": derivations.sketch_seed,
    "jury place": derivations.jury_place,
    "case": derivations.case,
    "sketch share": derivations.sketch_share,
    "dealing challenge": derivations.dealing_challenge,
    "for a juror": derivations.juror_binding,
    "envelope key": derivations.envelope_key,
    "jury request": derivations.jury_request,
    "lock pad": derivations.lock_pad,
    "sketch sum": derivations.sketch_sum,
    "transcript": derivations.transcript,
    "claim": derivations.claim_hash,
    "settings": settings,
    "run config": records.settings_digest,
    "audit record": lambda body: Line(body, b"").digest,
    "tpm credential": _credential,
    "board": lambda pem, by_name, at: Anchor(certificates=pem, by_name=by_name).place(at),
    "no model": lambda: _NO_MODEL.model,
    "no settings": lambda: _NO_MODEL.settings,
}


@pytest.mark.parametrize("name", DERIVATIONS)
def test_a_vector_follows_from_the_documented_rule(name):
    vector = DERIVATIONS[name]
    output = compute(vector, vector["parts"], vector.get("secret"), vector.get("tail", b""))
    assert output == vector["output"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_the_released_output(name):
    vector = DERIVATIONS[name]
    assert FUNCTIONS[name](*vector["inputs"].values()) == vector["output"]


def test_the_hash_of_source_files(tmp_path):
    vector = DERIVATIONS["software"]
    for name, text in vector["inputs"]["files"].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hash_sources([tmp_path]) == f"sha256:{vector['output'].hex()}"


def test_the_hash_that_a_policy_pins():
    sources = [hash_sources(map(Path, each.__path__)) for each in (json, secagg, secagg_clients)]
    assert (
        code_hash(["json:loads"]) == f"sha256:{released('code', 1, 'json:loads', *sources).hex()}"
    )


def test_the_means_that_a_site_remembers(tmp_path):
    site = secagg.provision(tmp_path, sites=3) / "sites/site-0"
    limit_probing(site, Statistics(mean=[0.5, -2.0]))
    (remembered,) = site.glob("state/census/*")
    assert remembered.read_bytes() == DERIVATIONS["means"]["output"]


def test_a_checkpoint_is_read_and_written_as_it_was(tmp_path):
    vector, path = load("records")["checkpoint"], tmp_path / "checkpoint.safetensors"
    path.write_bytes(vector["file"])
    checkpoint = read_checkpoint(tmp_path, print)
    assert derivations.model_digest(checkpoint.model) == DERIVATIONS["model"]["output"]
    checkpoint.write(tmp_path / "again")
    with safe_open(path, "numpy") as old, safe_open(tmp_path / "again" / path.name, "numpy") as new:
        assert new.metadata() == old.metadata()


def labels_in(path):
    tree = ast.parse(path.read_text())
    constants = {
        ast.unparse(node.targets[0]): node.value for node in tree.body if type(node) is ast.Assign
    }
    places = {"digest": 0, "hasher": 0, "frame": 0, "derive": 1, "self._derived": 0}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            place = places.get(ast.unparse(node.func).removeprefix("hashing."))
            for label in node.args[place : place + 1] if place is not None else ():
                label = constants.get(ast.unparse(label), label)
                if isinstance(label, ast.Constant):
                    yield label.value


def test_every_label_in_the_source_has_a_vector():
    paths = [
        path for top in ("secagg", "clients", "server") for path in ROOT.glob(f"{top}/**/*.py")
    ]
    used = {label for path in paths for label in labels_in(path)}
    assert used == {vector["label"] for vector in DERIVATIONS.values()}
