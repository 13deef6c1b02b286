"""Each token is built from a vendor's documented claims, and signed with a key made here."""

import hashlib
import hmac
import json
from base64 import b64encode
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import cache

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from jwcrypto.common import base64url_encode
from jwcrypto.jwk import JWK
from jwcrypto.jws import JWS

from secagg.enrolment.references import References
from secagg.errors import ConfigError, VerificationError
from secagg.identity import vendor
from secagg.identity.evidence import MAX_EVIDENCE_BYTES, MAX_MEASUREMENT, Evidence
from secagg.identity.tpm_emulator import Authority
from secagg.identity.vendor import VendorAppraiser
from tests.identity.makers import raw, read, reissue, subordinate, usage

NOW = 1_800_000_000
BINDING = b"\xfb\xff" * 16  # differs between the two base64 alphabets
HASH = "5a" * 48
MISSING = object()
AZURE = "https://example.eus.attest.azure.net"
INTEL = "https://portal.trustauthority.intel.com"
NVIDIA = "https://nras.attestation.nvidia.com"
SUPPORT = "submods.confidential_space.support_attributes"


@cache
def key(algorithm, owner="vendor"):
    if algorithm == "ES384":
        return JWK.generate(kty="EC", crv="P-384", kid="1")
    return JWK.generate(kty="RSA", size=2048, kid="1")


def jwks(*entries):
    return json.dumps({"keys": entries}).encode()


def sign(claims, algorithm, signer, **header):
    token = JWS(claims if isinstance(claims, bytes) else json.dumps(claims).encode())
    token.add_signature(signer, protected={"alg": algorithm, "kid": "1", **header})
    return token.serialize(compact=True)


def forge(claims, algorithm, secret=None):
    text = ".".join(base64url_encode(json.dumps(part)) for part in ({"alg": algorithm}, claims))
    mac = hmac.digest(secret, text.encode(), "sha256") if secret else b""
    return f"{text}.{base64url_encode(mac)}"


def certificate(signer):
    private, name = signer.get_op_key("sign"), x509.Name.from_rfc4514_string("CN=test")
    dates = datetime(2020, 1, 1), datetime(2021, 1, 1)
    builder = x509.CertificateBuilder(name, name, private.public_key(), 1, *dates)
    der = builder.sign(private, hashes.SHA256()).public_bytes(serialization.Encoding.DER)
    return b64encode(der).decode()


def nest(flat):
    claims = {}
    for path, value in flat.items():
        *parents, name = path.split(".")
        place = claims
        for parent in parents:
            place = place.setdefault(parent, {})
        if value is not MISSING:
            place[name] = deepcopy(value)
    return claims


def bundle(gpus, changes=(), sent=None, tag="SHA-256", signer=None):
    digests = {name: hashlib.sha256(token.encode()).hexdigest() for name, token in gpus.items()}
    overall = {
        "iss": NVIDIA,
        "exp": NOW + 300,
        "eat_nonce": BINDING.hex(),
        "x-nvidia-overall-att-result": True,
        "submods": {name: ["DIGEST", [tag, digest]] for name, digest in digests.items()},
        **dict(changes),
    }
    token = sign(nest(overall), "ES384", signer or key("ES384"))
    return json.dumps([["JWT", token], gpus if sent is None else sent]).encode()


@dataclass(frozen=True)
class Service:
    """A stand-in for a vendor. It restates the claims, so that a slip in a profile shows."""

    profile: str
    algorithm: str
    issuer: str
    measurement: str
    nonce: tuple[str, str]
    debug: dict  # the value when debugging is off, and when it is on
    required: dict

    def claims(self, changes=()):
        flat = {"iss": self.issuer, "nbf": NOW, "exp": NOW + 300, self.measurement: HASH}
        flat |= {path: off for path, (off, _) in self.debug.items()}
        return nest(flat | dict([self.nonce]) | self.required | dict(changes))

    def token(self, changes=()):
        return sign(self.claims(changes), self.algorithm, key(self.algorithm))

    def appraiser(self, **options):
        options.setdefault("keys", jwks(key(self.algorithm).export_public(True)))
        options.setdefault("claims", {self.measurement: ["00" * 48, HASH]})
        options.setdefault("issuer", AZURE if self.profile == "azure" else None)
        return VendorAppraiser(self.profile, **options)

    def appraise(self, token, binding=BINDING, now=NOW, **options):
        if isinstance(token, str):
            token = bundle({"GPU-0": token}) if self.profile == "nvidia" else token.encode()
        return self.appraiser(**options).appraise(b"", token + b"\n", binding, b"", now)


SERVICES = {
    "nvidia": Service(
        "nvidia",
        "ES384",
        NVIDIA,
        "x-nvidia-gpu-driver-version",
        ("eat_nonce", BINDING.hex()),
        {"dbgstat": ("disabled", "enabled")},
        {
            "secboot": True,
            "measres": "success",
            "x-nvidia-gpu-attestation-report-signature-verified": True,
            "x-nvidia-gpu-attestation-report-nonce-match": True,
        },
    ),
    "intel-tdx": Service(
        "intel",
        "PS384",
        INTEL,
        "tdx.tdx_mrtd",
        ("tdx.attester_held_data", b64encode(BINDING).decode()),
        {"tdx.tdx_is_debuggable": (False, True)},
        {"tdx.attester_tcb_status": "UpToDate"},
    ),
    "intel-sgx": Service(
        "intel",
        "PS384",
        INTEL,
        "sgx.sgx_mrenclave",
        ("sgx.attester_held_data", b64encode(BINDING).decode()),
        {"sgx.sgx_is_debuggable": (False, True)},
        {"sgx.attester_tcb_status": "UpToDate"},
    ),
    "azure-vm": Service(
        "azure",
        "RS256",
        AZURE,
        "x-ms-isolation-tee.x-ms-sevsnpvm-launchmeasurement",
        ("x-ms-runtime.client-payload.nonce", b64encode(BINDING.hex().encode()).decode()),
        {
            "x-ms-isolation-tee.x-ms-sevsnpvm-is-debuggable": (False, True),
            "x-ms-azurevm-bootdebug-enabled": (False, True),
            "x-ms-azurevm-kerneldebug-enabled": (False, True),
            "x-ms-azurevm-hypervisordebug-enabled": (False, True),
            "x-ms-azurevm-debuggersdisabled": (True, False),
        },
        {
            "x-ms-attestation-type": "azurevm",
            "x-ms-isolation-tee.x-ms-attestation-type": "sevsnpvm",
            "x-ms-isolation-tee.x-ms-compliance-status": "azure-compliant-cvm",
            "secureboot": True,
        },
    ),
    "azure-sgx": Service(
        "azure",
        "RS256",
        AZURE,
        "x-ms-sgx-mrenclave",
        ("x-ms-sgx-ehd", base64url_encode(BINDING)),
        {"x-ms-sgx-is-debuggable": (False, True)},
        {"x-ms-attestation-type": "sgx"},
    ),
    "google": Service(
        "google",
        "RS256",
        "https://confidentialcomputing.googleapis.com",
        "submods.container.image_digest",
        ("eat_nonce", BINDING.hex()),
        {"dbgstat": ("disabled-since-boot", "enabled")},
        {
            "swname": "CONFIDENTIAL_SPACE",
            "hwmodel": "GCP_INTEL_TDX",
            "secboot": True,
            SUPPORT: ["LATEST", "STABLE", "USABLE"],
        },
    ),
}
GPU, TDX, SGX, GOOGLE = (SERVICES[name] for name in ("nvidia", "intel-tdx", "azure-sgx", "google"))


@pytest.fixture(params=SERVICES)
def service(request):
    return SERVICES[request.param]


def refused(fault):
    return pytest.raises(VerificationError, match=f"^its vendor token .*{fault}")


def test_a_good_token_is_accepted(service):
    assert service.appraiser().challenge(b"", bytes(32)) == b""
    assert service.appraise(service.token()) == Evidence("vendor", f"{service.profile} {HASH}")


def test_a_token_for_another_request_is_refused(service):
    with refused("nonce"):
        service.appraise(service.token(), binding=bytes(32))
    path, good = service.nonce
    for nonce in (MISSING, "", good[:-4], good + "00", [], {good: good}):
        with refused("nonce"):
            service.appraise(service.token({path: nonce}))


def test_a_token_counts_only_while_it_is_valid(service):
    service.appraise(service.token({"nbf": NOW + vendor.CLOCK_SKEW, "exp": NOW + 1}))
    with refused("has expired"):
        service.appraise(service.token({"exp": NOW}))
    with refused("not valid yet"):
        service.appraise(service.token({"nbf": NOW + vendor.CLOCK_SKEW + 1}))


def test_debug_mode_must_be_ruled_out_in_so_many_words(service):
    for path, (off, on) in service.debug.items():
        for value in (on, MISSING, None, 0, 1, "false", [off]):
            with refused(f"debug mode: {path} is"):
                service.appraise(service.token({path: value}))


def test_reference_values_cannot_allow_debug_mode(service):
    for path, (_, on) in service.debug.items():
        claims = {service.measurement: [HASH], path: [on]}
        with refused("debug mode"):
            service.appraise(service.token({path: on}), claims=claims)


def test_each_required_claim_must_hold(service):
    for path in service.required:
        for value in (MISSING, False, "other", ["USABLE"]):
            with refused(f"{path} is"):
                service.appraise(service.token({path: value}))


def test_an_unsigned_token_is_refused(service):
    with refused("signature"):
        service.appraise(forge(service.claims(), "none"))


def test_hs256_is_refused_whatever_its_secret(service):
    public = key(service.algorithm)
    for secret in (b"secret", public.export_to_pem(), public.export_public().encode()):
        with refused("signature"):
            service.appraise(forge(service.claims(), "HS256", secret))


def test_a_pinned_key_counts_only_with_the_profiles_algorithm():
    with refused('no valid PS384 signature: its algorithm is "RS256"'):
        TDX.appraise(sign(TDX.claims(), "RS256", key("PS384")))


@pytest.mark.parametrize("place", ["kid", "jwk", "x5c", "jku", "x5u"])
def test_an_unpinned_key_is_refused_wherever_the_token_names_it(service, place):
    stranger = key(service.algorithm, "stranger")
    hints = {"kid": "1", "jwk": stranger.export_public(True), "x5c": [certificate(stranger)]}
    header = {place: hints.get(place, "https://keys.invalid/")}
    with refused("signature"):
        service.appraise(sign(service.claims(), service.algorithm, stranger, **header))


def test_another_issuer_is_refused(service):
    for issuer in (service.issuer + ".invalid", [service.issuer], MISSING):
        with refused("another issuer"):
            service.appraise(service.token({"iss": issuer}))


def test_a_configured_issuer_replaces_the_profiles():
    TDX.appraise(TDX.token({"iss": "https://eu.invalid"}), issuer="https://eu.invalid")
    with refused("another issuer"):
        TDX.appraise(TDX.token(), issuer="https://eu.invalid")


def test_a_configured_audience_must_be_named():
    for audience in ("ours", ["theirs", "ours"]):
        GOOGLE.appraise(GOOGLE.token({"aud": audience}), audience="ours")
    for audience in ("yours", ["theirs"], MISSING):
        with refused("another audience"):
            GOOGLE.appraise(GOOGLE.token({"aud": audience}), audience="ours")


def test_another_measurement_is_refused(service):
    for measurement in ("ff" * 48, [HASH], MISSING):
        with refused(f"reference values: {service.measurement} is"):
            service.appraise(service.token({service.measurement: measurement}))


def test_reference_values_match_by_type():
    claims = {SGX.measurement: [HASH], "x-ms-sgx-svn": [1]}
    SGX.appraise(SGX.token({"x-ms-sgx-svn": 1}), claims=claims)
    for svn in (True, 1.0, "1"):
        with refused("x-ms-sgx-svn"):
            SGX.appraise(SGX.token({"x-ms-sgx-svn": svn}), claims=claims)


def test_an_operator_may_accept_another_patch_level():
    claims = {TDX.measurement: [HASH], "tdx.attester_tcb_status": ["SWHardeningNeeded"]}
    TDX.appraise(TDX.token({"tdx.attester_tcb_status": "SWHardeningNeeded"}), claims=claims)


@pytest.mark.parametrize("name", ["intel-tdx", "intel-sgx"])
@pytest.mark.parametrize("issuer", [INTEL, "Intel Trust Authority"])
def test_intels_older_token_is_named(name, issuer):
    version_1 = SERVICES[name].claims({"iss": issuer})
    version_1 |= version_1.pop(name.removeprefix("intel-"))
    with refused("is of Intel's version 1.*ask for version 2"):
        SERVICES[name].appraise(sign(version_1, "PS384", key("PS384")))


def test_a_token_for_other_hardware_is_named():
    with refused("other hardware: it has sgx.sgx_mrenclave"):
        TDX.appraise(SERVICES["intel-sgx"].token())
    bare = {SGX.measurement: MISSING, "x-ms-sevsnpvm-launchmeasurement": HASH}
    with refused("bare SEV-SNP"):
        SGX.appraise(SGX.token(bare))


@pytest.fixture
def intermediate(tmp_path):
    return subordinate(Authority.create(tmp_path), "CN=GPU Intermediate")


def certified(signer, authority, **changes):
    """An entry of NVIDIA's JWKS: a short-lived key, and its authority's certificate."""
    changes = {"put": [usage("digital_signature")], "drop": [x509.BasicConstraints]} | changes
    public = signer.get_op_key("verify")
    leaf = reissue(authority.certificate, authority, key=public, subject="CN=GPU", **changes)
    chain = [b64encode(raw(each)).decode() for each in (leaf, authority.certificate)]
    return {**signer.export_public(True), "x5c": chain}


def with_keys(signer, *entries):
    tokens = bundle({"GPU-0": sign(GPU.claims(), "ES384", signer)}, signer=signer)
    return json.dumps([*json.loads(tokens), {"keys": entries}]).encode()


def test_a_pinned_intermediate_outlasts_nvidias_signing_keys(intermediate, tmp_path):
    (tmp_path / "nvidia.der").write_bytes(raw(intermediate.certificate))
    (tmp_path / "references.toml").write_text(
        '[members.gpu]\nkind = "vendor"\nprofile = "nvidia"\nroots = ["nvidia.der"]'
    )
    appraiser = References.read(tmp_path / "references.toml").of("gpu", "vendor").appraiser
    for signer in (key("ES384", "monday"), key("ES384", "wednesday")):
        other = certified(key("ES384"), intermediate) | {"kid": "2"}
        evidence = with_keys(signer, other, certified(signer, intermediate))
        assert appraiser.appraise(b"", evidence, BINDING, b"", NOW).kind == "vendor"


def test_the_chain_may_be_in_the_tokens_header(intermediate):
    chain = certified(key("RS256"), intermediate)["x5c"]
    token = sign(GOOGLE.claims(), "RS256", key("RS256"), x5c=chain)
    GOOGLE.appraise(token, keys=None, roots=read(intermediate.certificate))


def test_a_key_that_the_holder_brings_counts_only_if_a_pinned_root_certifies_it(
    intermediate, tmp_path
):
    signer, pinned = key("ES384", "stranger"), read(intermediate.certificate)
    good = certified(signer, intermediate)
    namesake = subordinate(Authority.create(tmp_path), "CN=GPU Intermediate")
    for entry, fault in (
        (certified(signer, namesake), "was not signed by the key of|whose certificate is missing"),
        (certified(signer, intermediate, years=(2000, 2001)), '"GPU" expired'),
        (certified(signer, intermediate, put=[usage("key_agreement")]), "not for a key that signs"),
        (certified(signer, intermediate, drop=[]), "not for a key that signs"),
        (certified(key("RS256"), intermediate), "not for an ES384 key"),
        (
            good | {"x5c": certified(key("ES384"), intermediate)["x5c"]},
            "the key in its certificate",
        ),
        (good | {"kid": "2"}, "no chain"),
        (good | {"x5c": ["AAAA"]}, "malformed"),
        *((good | {"x5c": junk}, "no chain") for junk in ([], [1], "a", ["é"], good["x5c"] * 5)),
    ):
        with refused(f"({fault})"):
            GPU.appraise(with_keys(signer, entry), keys=None, roots=pinned)
    with refused("by a pinned key"):
        GPU.appraise(with_keys(signer, good))


def test_googles_nonce_may_be_one_of_a_list():
    GOOGLE.appraise(GOOGLE.token({"eat_nonce": ["another nonce", BINDING.hex()]}))
    with refused("nonce"):
        GOOGLE.appraise(GOOGLE.token({"eat_nonce": ["another nonce", [BINDING.hex()]]}))


@pytest.mark.parametrize("tag", ["SHA-256", "SHA256"])
def test_nvidia_needs_no_reference_values_and_reports_the_drivers(tag):
    changes = {GPU.measurement: "550.90.07", "eat_nonce": BINDING.hex().upper()}
    gpus = {f"GPU-{index}": GPU.token(changes) for index in range(8)}
    assert GPU.appraise(bundle(gpus, tag=tag), claims={}).measurement == "nvidia 550.90.07"


def test_a_measurement_is_bounded_printable_text():
    evidence = GPU.appraise(GPU.token({GPU.measurement: "\x1b\ud800\n" * 200}), claims={})
    assert evidence.measurement.isprintable()
    assert len(evidence.measurement) == MAX_MEASUREMENT
    for version in (MISSING, "", 550):
        with refused("has no text"):
            GPU.appraise(GPU.token({GPU.measurement: version}), claims={})


def test_a_gpu_in_debug_mode_cannot_hide_in_a_bundle():
    good = GPU.token()
    gpus = {"GPU-0": good, "GPU-1": GPU.token({"dbgstat": "enabled"})}
    with refused("debug mode"):
        GPU.appraise(bundle(gpus))
    with refused("not the one it lists"):
        GPU.appraise(bundle(gpus, sent={"GPU-0": good, "GPU-1": good}))
    for sent in ({"GPU-0": good}, {}, {**gpus, "GPU-2": good}):
        with refused("each GPU that it lists"):
            GPU.appraise(bundle(gpus, sent=sent))


def test_a_bundle_without_a_gpu_is_refused():
    with refused("each GPU"):
        GPU.appraise(bundle({}))


@pytest.mark.parametrize(
    ("path", "value", "fault"),
    [
        ("x-nvidia-overall-att-result", False, "success"),
        ("eat_nonce", "00", "nonce"),
        ("exp", NOW, "expired"),
        ("iss", "NV-Attestation-SDK", "issuer"),
        ("submods", ["GPU-0"], "each GPU"),
        ("submods", {"GPU-0": 1}, "not the one"),
    ],
)
def test_the_overall_token_is_checked_too(path, value, fault):
    with refused(fault):
        GPU.appraise(bundle({"GPU-0": GPU.token()}, {path: value}))


def test_the_overall_token_needs_the_vendors_signature():
    with refused("signature"):
        GPU.appraise(bundle({"GPU-0": GPU.token()}, signer=key("ES384", "stranger")))


def test_long_evidence_is_refused_unread(service):
    with refused("longer than"):
        service.appraise(service.token({"padding": "a" * MAX_EVIDENCE_BYTES}))


def test_only_the_compact_form_is_read():
    parts = zip(("protected", "payload", "signature"), GOOGLE.token().split("."), strict=True)
    with refused("not a JWT"):
        GOOGLE.appraise(json.dumps(dict(parts)))


def test_junk_is_refused(service):
    headers = (b"[" * 20_000, b"[]", b"\xff", b'{"alg": []}', b'{"alg": "RS256", "crit": 1}')
    tokens = [f"{base64url_encode(header)}.e30.AAAA" for header in headers]
    bundles = [b'[["JWT", "\\ud800"], {}]', b'[["JWT", 1], {}]', b'[["JWT", "a.a.a"], {}]']
    for junk in (b"", b"\xff", b"[" * 20_000, "a.a.a", *tokens, *bundles):
        with refused(""):
            service.appraise(junk)


def test_signed_junk_is_refused(service):
    not_a_number = json.dumps(service.claims({"other": float("nan")})).encode()
    for payload in (b"[]", b"\xff", b'{"a":' * 5_000, b"9" * 5_000, not_a_number):
        with refused("not a JSON object"):
            service.appraise(sign(payload, service.algorithm, key(service.algorithm)))
    for changes in ({"exp": MISSING}, {"exp": 1e300}, {"exp": str(NOW + 9)}, {"nbf": None}):
        with refused("whole seconds"):
            service.appraise(service.token(changes))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(SERVICES.values())), JSON, st.data())
def test_no_claim_raises_anything_but_a_verification_error(service, value, data):
    claims = service.claims()
    claims[data.draw(st.sampled_from(sorted(claims)))] = value
    with suppress(VerificationError):
        service.appraise(sign(claims, service.algorithm, key(service.algorithm)))


def test_keys_may_be_certificates_among_others_behind_a_bom():
    others = [key("ES384").export_public(True), key("RS256", "stranger").export_public(True)]
    pinned = {"kty": "RSA", "kid": "2", "x5c": [certificate(key("RS256"))]}
    SGX.appraise(SGX.token(), keys=b"\xef\xbb\xbf" + jwks(*others, {"kty": "new"}, pinned))


@pytest.mark.parametrize("keys", [b"", b"[]", b"{}", b'{"keys": [1]}', b"\xff"])
def test_keys_must_be_a_jwks(keys):
    with pytest.raises(ConfigError, match="not a JWKS"):
        GOOGLE.appraiser(keys=keys)


def test_secret_keys_cannot_be_pinned():
    public = key("RS256").export_public(True)
    with pytest.raises(ConfigError, match="symmetric key"):
        GOOGLE.appraiser(keys=jwks(public, {"kty": "oct", "k": "c2VjcmV0"}))
    with pytest.raises(ConfigError, match="private key"):
        GOOGLE.appraiser(keys=jwks(public, key("RS256").export_private(True)))


def test_one_key_must_suit_the_algorithm():
    public = key("RS256").export_public(True)
    unfit = [
        JWK.generate(kty="RSA", size=1024).export_public(True),
        JWK.generate(kty="EC", crv="P-256").export_public(True),
        *({**public, name: value} for name, value in [("alg", "PS384"), ("n", 1), ("e", [])]),
        {"kty": "RSA", "use": "enc", "x5c": [certificate(key("RS256"))]},
        *({"kty": "RSA", "x5c": chain} for chain in ([], ["AAAA"], [1], None)),
    ]
    for service in (GOOGLE, GPU):
        with pytest.raises(ConfigError, match=f"no {service.algorithm} signing key"):
            service.appraiser(keys=jwks(*unfit))


def test_bad_settings_name_their_cause():
    with pytest.raises(ConfigError, match="unknown vendor profile amd: use one of nvidia"):
        VendorAppraiser("amd", jwks(), {})
    with pytest.raises(ConfigError, match="needs keys, or roots"):
        GPU.appraiser(keys=None)
    with pytest.raises(ConfigError, match="needs an issuer"):
        SGX.appraiser(issuer=None)
    for claims in ({}, {"tdx.tdx_mrtd": [HASH], "sgx.sgx_mrenclave": [HASH]}):
        with pytest.raises(ConfigError, match=r"one measurement: tdx\.tdx_mrtd or sgx"):
            TDX.appraiser(claims=claims)
    for allowed in (HASH, [], [None], [1.5], True):
        with pytest.raises(ConfigError, match="needs a list"):
            TDX.appraiser(claims={TDX.measurement: allowed})
