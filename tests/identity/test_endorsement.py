"""Which endorsement certificates the issuer takes, asked as an operator would: by the command."""

import ssl
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding

from secagg.errors import ConfigError, VerificationError
from secagg.identity import der
from secagg.identity.certificates import MAX_OFFERED
from secagg.identity.endorsement import ENDORSEMENT_PURPOSE, TPM_MANUFACTURER
from secagg.identity.tpm_emulator import Authority
from tests.commands import secagg
from tests.identity.makers import CA, raw, reissue, rewritten, subordinate, usage, with_room_below

RSA = rsa.generate_private_key(65537, 2048)
MODULUS = RSA.public_key().public_numbers().n
MODEL = x509.ObjectIdentifier("2.23.133.2.2")
UNKNOWN = x509.UnrecognizedExtension(x509.ObjectIdentifier("2.999.1"), b"\x05\x00")
BARE = [x509.ExtendedKeyUsage, x509.SubjectAlternativeName]
ECDSA_SHA256 = bytes.fromhex("06082a8648ce3d040302")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return with_room_below(Authority.create(tmp_path))


@pytest.fixture
def middle(root):
    return subordinate(root, "CN=Maker CA+O=Maker+C=TW")


@pytest.fixture
def leaf(middle):
    attributes = [x509.NameAttribute(TPM_MANUFACTURER, "id:1"), x509.NameAttribute(MODEL, "chip")]
    chip = x509.DirectoryName(x509.Name([x509.RelativeDistinguishedName(attributes)]))
    model = middle.endorse(RSA.public_key())
    return reissue(model, middle, put=[x509.SubjectAlternativeName([chip])])


def pem(*certificates):
    return "".join(ssl.DER_cert_to_PEM_cert(raw(each)) for each in certificates).encode()


def check(leaf, *authorities):
    """The last authority is the root."""
    *links, root = (getattr(each, "certificate", each) for each in authorities)
    Path("ek").write_bytes(raw(leaf))
    Path("root").write_bytes(pem(root))
    Path("links").write_bytes(pem(*links))
    return secagg(f"issuer check ek --root root {'--intermediate links' if links else ''}")


def refused(cause, *chain):
    with pytest.raises(VerificationError, match=f"^ek would be refused: .*{cause}"):
        check(*chain)


def test_the_answer_shows_the_key_and_the_chain(leaf, middle, root):
    shown = check(leaf, middle, root)
    assert all(part in shown for part in ("RSA 2048", "Maker CA", "2100-01-01", "would accept"))


def test_an_intermediate_can_be_pinned_as_the_root(leaf, middle):
    check(leaf, middle)


# Encodings


def unsorted_sets(element):
    if element.tag == 0x31:
        return der.encode(0x31, *(child.raw for child in reversed(element.children)))


def null_parameters(element):
    if element.content == ECDSA_SHA256:
        return der.encode(0x30, ECDSA_SHA256, b"\x05\x00")


def padded_serial(element):
    if element.tag == 0x02 and len(element.content) > 8:
        return der.encode(0x02, b"\0\0", element.content)


def long_lengths(element):
    if element.tag == 0x30:
        return b"\x30\x82" + len(element.content).to_bytes(2) + element.content


def stated_defaults(element):
    if element.raw == b"\x04\x02\x30\x00":
        return b"\x04\x05\x30\x03\x01\x01\x00"  # not an authority
    if element.raw == b"\x01\x01\xff":
        return b"\x01\x01\x01"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "slip", [unsorted_sets, null_parameters, padded_serial, long_lengths, stated_defaults]
)
def test_a_chain_that_is_not_strict_der_is_accepted_if_its_signatures_hold(
    leaf, middle, root, slip
):
    pairs = (leaf, middle), (middle.certificate, root), (root.certificate, root)
    chain = [rewritten(certificate, signer, slip) for certificate, signer in pairs]
    with pytest.raises(ValueError, match="asn1"):
        _ = x509.load_der_x509_certificate(chain[0]).extensions
    check(*chain)
    check(chain[0], middle, root)
    # The same fields in other bytes than were signed.
    body, algorithm, _ = der.first_element(chain[0]).children
    signature = der.first_element(raw(leaf)).children[2]
    refused("not signed by", der.encode(0x30, body.raw, algorithm.raw, signature.raw), middle, root)


def test_a_slip_in_an_extension_that_is_not_read_does_no_harm(leaf, middle, root):
    policies = x509.UnrecognizedExtension(x509.CertificatePolicies.oid, b"not DER")
    check(reissue(leaf, middle, put=[policies], critical=False), middle, root)


@pytest.mark.parametrize("padding", [b"\xff" * 400, bytes(400), b"\n"])
def test_what_follows_a_certificate_is_passed_over(leaf, middle, root, padding):
    check(raw(leaf) + padding, raw(middle.certificate) + padding, raw(root.certificate) + padding)


@pytest.mark.parametrize(
    "form",
    [
        lambda *chain: b"".join(map(raw, chain)),
        pem,
        lambda *chain: b"\xef\xbb\xbf" + pem(*chain).replace(b"\n", b"\r\n"),
        lambda *chain: b"0: from openssl x509 -text\n" + pem(*chain),
    ],
    ids=["der", "pem", "windows", "annotated"],
)
def test_each_file_may_be_der_or_pem_and_hold_several(leaf, middle, root, form):
    Path("ek").write_bytes(form(leaf, middle.certificate))
    Path("root").write_bytes(form(Authority.create(Path()).certificate, root.certificate))
    secagg("issuer check ek --root root")


def test_a_file_that_is_no_certificate_is_named(leaf, middle, root):
    for content, cause in (
        (b"", "holds no certificate"),
        (b"-----BEGIN PUBLIC KEY-----", "holds no certificate"),
        (raw(leaf)[:-1], "cut short"),
        (pem(b"\x30\x00"), "malformed"),
        (b"\x30\x80" + bytes(9), "no length"),
    ):
        with pytest.raises(ConfigError, match=f"^ek: .*{cause}"):
            check(content, middle, root)


def test_a_certificate_that_could_be_read_two_ways_is_refused(leaf, middle, root):
    def second_usage(element):
        if element.content.startswith(bytes.fromhex("0603551d0f")):
            return element.raw * 2

    def nested(element):
        deep = b""
        for _ in range(20):
            deep = der.encode(0x30, deep)
        return deep if element.tag == 0x31 else None

    head, _, tail = raw(leaf).rpartition(ECDSA_SHA256)
    for content, cause in (
        (rewritten(leaf, middle, second_usage), "an extension twice"),
        (rewritten(leaf, middle, nested), "nested too deeply"),
        (head + ECDSA_SHA256[:-1] + b"\x03" + tail, "two algorithms"),
    ):
        with pytest.raises(ConfigError, match=cause):
            check(content, middle, root)


# Chains


def test_policies_may_be_critical(leaf, root):
    anything = x509.PolicyInformation(x509.CertificatePoliciesOID.ANY_POLICY, ["https://x.invalid"])
    middle = subordinate(root, put=[x509.CertificatePolicies([anything])])
    check(reissue(leaf, middle), middle, root)


def test_an_unknown_extension_matters_only_if_it_is_critical(leaf, middle, root):
    check(reissue(leaf, middle, put=[UNKNOWN], critical=False), middle, root)
    refused("unsupported extension 2.999.1", reissue(leaf, middle, put=[UNKNOWN]), middle, root)


@pytest.mark.parametrize(
    "scheme", [padding.PKCS1v15(), padding.PSS(padding.MGF1(hashes.SHA384()), 48)]
)
def test_an_authority_may_sign_by_rsa(leaf, root, scheme):
    middle = subordinate(root, key=RSA)
    dates = leaf.not_valid_before_utc, leaf.not_valid_after_utc
    builder = x509.CertificateBuilder(
        middle.certificate.subject,
        leaf.subject,
        leaf.public_key(),
        1,
        *dates,
        list(leaf.extensions),
    )
    signed = builder.sign(RSA, hashes.SHA384(), rsa_padding=scheme).public_bytes(Encoding.DER)
    check(signed, middle, root)
    refused("not signed by the key", signed[:-1] + bytes([signed[-1] ^ 1]), middle, root)
    refused("not signed by the key", signed, subordinate(root), root)


def test_sha1_is_refused(leaf, middle, root):
    def sha1(element):
        return bytes.fromhex("06072a8648ce3d0401") if element.raw == ECDSA_SHA256 else None

    refused("with SHA-256", rewritten(leaf, middle, sha1, hashes.SHA1()), middle, root)


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        ({"put": [x509.BasicConstraints(False, None)]}, "is not an authority"),
        ({"drop": [x509.BasicConstraints]}, "is not an authority"),
        ({"put": [usage("digital_signature")]}, "may not sign certificates"),
        ({"years": (2000, 2001)}, "expired at 2001-01-01"),
        ({"years": (2099, 2100)}, "is not valid until 2099-01-01"),
        ({"put": [UNKNOWN]}, "depends on the unsupported extension"),
        (
            {"put": [x509.NameConstraints([x509.DNSName("x.invalid")], None)], "critical": False},
            "depends on the unsupported extension 2.5.29.30",
        ),
        ({"key": rsa.generate_private_key(65537, 1024)}, "has neither 2048 bits"),
        ({"key": ec.generate_private_key(ec.SECP224R1())}, "has neither 2048 bits"),
    ],
)
def test_a_flawed_authority_is_named_whether_or_not_it_is_pinned(leaf, root, flaw, cause):
    middle = subordinate(root, **flaw)
    refused(f'"b" {cause}', reissue(leaf, middle), middle, root)
    refused(f'"b" {cause}', reissue(leaf, middle), middle)


def test_an_authority_for_other_purposes_is_no_link_but_can_be_pinned(leaf, root):
    def chain(*purposes):
        middle = subordinate(root, put=[x509.ExtendedKeyUsage(purposes)])
        return reissue(leaf, middle, drop=BARE), middle

    check(*chain(x509.OID_SERVER_AUTH, ENDORSEMENT_PURPOSE), root)
    check(*chain(x509.ExtendedKeyUsageOID.ANY_EXTENDED_KEY_USAGE), root)
    refused('"b" is an authority for other purposes', *chain(x509.OID_SERVER_AUTH), root)
    check(*chain(x509.OID_SERVER_AUTH))


def test_an_expired_certificate_is_refused(leaf, middle, root):
    refused("the certificate expired at", reissue(leaf, middle, years=(2000, 2001)), middle, root)


def test_a_missing_link_is_named(leaf, middle, root):
    refused('was issued by "Maker CA", whose certificate is missing', leaf, root)
    stranger = subordinate(root, "CN=stranger")
    refused('"secagg emulated TPMs" is not a pinned root', leaf, middle, root, stranger)


def test_a_root_with_the_pinned_name_and_another_key_is_refused(leaf, middle, root):
    refused("was not signed by the key of", leaf, middle, root, Authority.create(Path()))


def test_a_root_limits_the_authorities_below_it(leaf, middle, root):
    lower = subordinate(middle, "CN=lower")
    chain = reissue(leaf, lower), lower, middle
    one, two = (
        reissue(root.certificate, root, put=[x509.BasicConstraints(True, n)]) for n in (1, 2)
    )
    check(*chain, two)
    refused("allows 1 authorities below it", *chain, one)


def test_the_search_passes_over_an_expired_namesake_and_a_loop(leaf, middle, root):
    expired = reissue(middle.certificate, root, years=(2000, 2001))
    loop = reissue(middle.certificate, middle)
    check(leaf, expired, loop, middle, root)
    refused("", leaf, expired, loop, root)


def test_a_tpm_may_bring_only_so_many_intermediates(leaf, middle, root):
    check(raw(leaf) + raw(middle.certificate) * MAX_OFFERED, root)
    refused("more than", raw(leaf) + raw(middle.certificate) * (MAX_OFFERED + 1), root)


# What the certificate is for


@pytest.mark.parametrize("drop", [BARE[:1], BARE[1:], BARE, [*BARE, x509.BasicConstraints]])
def test_the_purpose_and_the_chips_name_are_optional(leaf, middle, root, drop):
    check(reissue(leaf, middle, subject="CN=6524,O=Cloud", drop=drop), middle, root)


@pytest.mark.parametrize("drop", [[], BARE], ids=["maker", "cloud"])
@pytest.mark.parametrize(
    ("put", "cause"),
    [
        (CA, "it is an authority's"),
        (usage("digital_signature"), "its key signs"),
        (usage("digital_signature", "key_encipherment"), "its key signs"),
        (usage("content_commitment", "key_agreement"), "its key signs"),
        (usage("key_cert_sign", "key_encipherment"), "its key signs"),
        (usage("data_encipherment"), "its key does not decrypt"),
        (x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), "it states other purposes"),
    ],
)
def test_a_makers_other_certificates_are_refused(leaf, middle, root, drop, put, cause):
    other = reissue(leaf, middle, put=[put], drop=drop)
    refused(f"not for a TPM's endorsement key: {cause}", other, middle, root)


def test_a_certificate_with_no_usage_or_for_a_host_is_refused(leaf, middle, root):
    refused("states no key usage", reissue(leaf, middle, drop=[x509.KeyUsage]), middle, root)
    host = x509.SubjectAlternativeName([x509.DNSName("x.invalid")])
    refused("other than a TPM", reissue(leaf, middle, put=[host], drop=BARE), middle, root)


@pytest.mark.parametrize(
    "key",
    [
        ec.generate_private_key(ec.SECP256K1()).public_key(),
        ed25519.Ed25519PrivateKey.generate().public_key(),
        rsa.RSAPublicNumbers(65537, MODULUS >> 1024 | 1).public_key(),
        rsa.RSAPublicNumbers(3, MODULUS).public_key(),
    ],
    ids=["curve", "edwards", "short", "exponent"],
)
def test_only_the_standard_kinds_of_key_are_accepted(middle, root, key):
    refused("not of a standard kind", middle.endorse(key), middle, root)
