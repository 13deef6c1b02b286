import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding, load_der_public_key

from secagg.crypto.hashing import sha256
from secagg.errors import ConfigError, VerificationError
from secagg.identity import tpm_attester
from secagg.identity.endorsement import KEY_KINDS, Makers
from secagg.identity.evidence import MAX_MEASUREMENT, Evidence
from secagg.identity.tpm_appraiser import TpmAppraiser, _credential
from secagg.identity.tpm_attester import CHAIN_INDICES, TpmAttester, tools_for
from secagg.identity.tpm_emulator import Authority, emulated_tpm
from secagg.identity.tpm_structures import MAX_MESSAGE_BYTES, Answer, Attribute, Offer, sized
from tests.identity.makers import raw, read, reissue, subordinate, usage, with_room_below

BINDING, SECRET = b"b" * 32, b"s" * 32
NOW = 1_800_000_000
PCRS = (0, 7)
ZERO = bytes(32)
FIRMWARE = sha256(ZERO + sha256(b"firmware"))
REFERENCES = {0: [FIRMWARE], 7: [ZERO]}
NO_CHAIN = "has no valid chain to a pinned root"


def appraising(roots, emulators, intermediates, pcrs, chips=()):
    makers = Makers(read(*roots), read(*emulators), read(*intermediates))
    return TpmAppraiser(makers, pcrs, read(*chips))


@dataclass(frozen=True)
class Exchange:
    appraiser: TpmAppraiser
    offer: bytes
    evidence: bytes
    binding: bytes = BINDING
    secret: bytes = SECRET

    @classmethod
    def run(cls, appraiser, attester):
        offer = attester.offer()
        return cls(appraiser, offer, attester.attest(BINDING, appraiser.challenge(offer, SECRET)))

    @property
    def offered(self):
        return Offer.parse(self.offer)

    @property
    def answer(self):
        return Answer.parse(self.evidence)

    def answering(self, **changes):
        return replace(self, evidence=replace(self.answer, **changes).encode())

    def offering(self, **changes):
        """As if the challenge had been opened, so that only the change itself can be refused."""
        offer = replace(self.offered, **changes).encode()
        return replace(self, offer=offer).answering(credential=_credential(SECRET, offer))

    def certified(self, certificate):
        return self.offering(certificate=certificate.public_bytes(Encoding.DER))

    def pinning(self, roots=(), emulators=(), intermediates=(), pcrs=REFERENCES):
        return replace(self, appraiser=appraising(roots, emulators, intermediates, pcrs))

    def appraise(self):
        return self.appraiser.appraise(self.offer, self.evidence, self.binding, self.secret, NOW)

    def refused(self, reason):
        with pytest.raises(VerificationError, match=reason):
            self.appraise()


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority.create(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def programs():
    if not shutil.which("swtpm") or not shutil.which("tpm2_quote"):
        pytest.skip("needs the system packages swtpm and tpm2-tools")


@pytest.fixture(scope="module")
def tpm(programs, authority, tmp_path_factory):
    with emulated_tpm(tmp_path_factory.mktemp("tpm"), authority) as tpm:
        tpm.extend(0, b"firmware")
        yield tpm


@pytest.fixture(scope="module")
def tampered_tpm(programs, authority, tmp_path_factory):
    with emulated_tpm(tmp_path_factory.mktemp("tampered"), authority) as tpm:
        tpm.extend(0, b"firmware")
        tpm.extend(7, b"bootkit")
        yield tpm


@pytest.fixture(scope="module")
def appraiser(authority):
    return appraising([], [authority.certificate], [], REFERENCES)


@pytest.fixture(scope="module")
def good(appraiser, tpm):
    return Exchange.run(appraiser, TpmAttester(tpm.tcti, PCRS))


@pytest.fixture(scope="module")
def tampered(appraiser, tampered_tpm):
    return Exchange.run(appraiser, TpmAttester(tampered_tpm.tcti, PCRS))


@pytest.fixture(scope="module")
def endorsement(good):
    return x509.load_der_x509_certificate(good.offered.certificate)


def signed_by_attestation_key(tpm, exchange, *commands):
    """The exchange with the files `quote` and `signature` that the commands leave."""
    with tools_for(tpm.tcti) as tools, tools.flushing():
        tools.write("quote", b"\0" + exchange.answer.quote[1:])
        tpm_attester._create_attestation_key(tools)
        for command in commands:
            tools.run(command)
        return exchange.answering(quote=tools.read("quote"), signature=tools.read("signature"))


def signed_in_software(exchange, quote):
    key = ec.generate_private_key(ec.SECP256R1())
    point = key.public_key().public_numbers()
    area = exchange.offered.attestation_key[:20] + sized(point.x.to_bytes(32), point.y.to_bytes(32))
    r, s = decode_dss_signature(key.sign(quote, ec.ECDSA(hashes.SHA256())))
    signature = exchange.answer.signature[:4] + sized(r.to_bytes(32), s.to_bytes(32))
    return exchange.offering(attestation_key=area).answering(quote=quote, signature=signature)


def leftovers(tpm):
    kinds = ("transient", "persistent", "loaded-session", "saved-session")
    with tools_for(tpm.tcti) as tools:
        return "".join(tools.run(f"getcap handles-{kind}") for kind in kinds)


# What is accepted


def test_a_good_quote_is_labelled_by_its_root(good, authority):
    measurement = f"pcrs 0,7 sha256:{sha256(FIRMWARE + ZERO).hex()}"
    assert good.appraise() == Evidence("tpm-emulated", measurement)
    assert good.pinning(roots=[authority.certificate]).appraise() == Evidence("tpm", measurement)


def test_the_label_follows_the_chain_when_both_kinds_are_pinned(good, authority, tmp_path):
    ours, namesake = [authority.certificate], [Authority.create(tmp_path).certificate]
    assert good.pinning(roots=ours, emulators=namesake).appraise().kind == "tpm"
    assert good.pinning(roots=namesake, emulators=ours).appraise().kind == "tpm-emulated"


def test_a_chain_that_reaches_both_kinds_counts_as_emulated(good, authority, endorsement):
    root = with_room_below(authority)
    middle = subordinate(root)
    exchange = good.certified(reissue(endorsement, middle))
    exchange = exchange.pinning([root.certificate], [middle.certificate], [middle.certificate])
    assert exchange.appraise().kind == "tpm-emulated"


def test_a_pcr_may_hold_any_of_its_allowed_values(good, authority):
    pcrs = {7: [ZERO], 0: [ZERO, FIRMWARE]}
    assert good.pinning([authority.certificate], pcrs=pcrs).appraise().kind == "tpm"


def test_every_static_pcr_fits_in_one_quote(tpm, authority):
    pcrs = {pcr: [value] for pcr, value in tpm.read(range(16)).items()}
    appraiser = appraising([authority.certificate], [], [], pcrs)
    evidence = Exchange.run(appraiser, TpmAttester(tpm.tcti, list(pcrs)[::-1])).appraise()
    assert len(evidence.measurement) <= MAX_MEASUREMENT


# Quotes


def test_a_replayed_answer_is_refused(good):
    replace(good, secret=b"S" * 32).refused("does not answer this challenge")


def test_a_replayed_quote_is_refused_beside_a_fresh_credential(good, tpm):
    binding, secret = b"B" * 32, b"S" * 32
    challenge = good.appraiser.challenge(good.offer, secret)
    fresh = Exchange(
        good.appraiser,
        good.offer,
        TpmAttester(tpm.tcti, PCRS).attest(binding, challenge),
        binding,
        secret,
    )
    fresh.appraise()
    stale = fresh.answering(quote=good.answer.quote, signature=good.answer.signature)
    stale.refused("made for another nonce")


def test_a_quote_for_another_holders_key_is_refused(good):
    replace(good, binding=b"B" * 32).refused("another key")


def test_a_changed_pcr_is_refused_by_name(tampered, tampered_tpm):
    tampered.refused(f"its PCR 7 is {tampered_tpm.read([7])[7].hex()}")


def test_good_values_beside_a_bad_quote_are_refused(tampered, good):
    tampered.answering(values=good.answer.values).refused("does not cover the PCR values")


def test_a_quote_that_was_edited_is_refused(tampered, good):
    quote = tampered.answer.quote[:-32] + good.answer.quote[-32:]
    tampered.answering(quote=quote, values=good.answer.values).refused("not signed by")


def test_other_pcrs_that_hold_the_right_values_are_refused(tampered_tpm, appraiser, good):
    exchange = Exchange.run(appraiser, TpmAttester(tampered_tpm.tcti, (0, 16)))
    assert exchange.answer.values == good.answer.values
    exchange.refused("not of exactly PCRs 0,7")


@pytest.mark.parametrize("banks", ["sha1:0,7", "sha256:0,7+sha1:0"])
def test_a_quote_of_another_bank_is_refused(tpm, good, banks):
    quote = f"quote -c ak.ctx -l {banks} -q {BINDING.hex()} -m quote -s signature"
    signed_by_attestation_key(tpm, good, quote).refused("not of the SHA-256 bank alone")


def test_a_lookalike_that_the_restricted_key_agreed_to_sign_is_refused(tpm, good):
    lookalike = signed_by_attestation_key(tpm, good, "sign -c ak.ctx -o signature quote")
    lookalike.refused("not generated by a TPM")


def test_another_statement_by_the_tpm_is_refused(tpm, good):
    clock = f"gettime -c ak.ctx -q {BINDING.hex()} --attestation quote -o signature"
    signed_by_attestation_key(tpm, good, clock).refused("another type of statement")


def test_a_signed_quote_is_still_parsed_strictly(good):
    quote, values = good.answer.quote, good.answer.values + ZERO
    signed_in_software(good, quote).appraise()
    signed_in_software(good, quote + b"\0").refused("its quote has bytes left over")
    signed_in_software(good, quote[:-1]).refused("its quote is cut short")
    longer = signed_in_software(good, quote[:-32] + sha256(values)).answering(values=values)
    longer.refused("PCR values has bytes left over")


def test_the_signature_does_not_choose_the_algorithm(good):
    sha1 = b"\x00\x18\x00\x04" + good.answer.signature[4:]
    good.answering(signature=sha1).refused("not ECDSA with SHA-256")


# Attestation keys


def test_an_attestation_key_from_another_tpm_cannot_answer(good, tampered, tpm, tampered_tpm):
    offer = replace(good.offered, certificate=tampered.offered.certificate).encode()
    challenge = good.appraiser.challenge(offer, SECRET)
    for either in (tpm, tampered_tpm):
        with pytest.raises(ConfigError, match="the challenge is for other keys"):
            TpmAttester(either.tcti, PCRS).attest(BINDING, challenge)
        assert leftovers(either) == ""


def test_a_credential_opened_for_one_offer_does_not_serve_another(good, tampered):
    forged = signed_in_software(tampered, good.answer.quote).answering(
        credential=tampered.answer.credential, values=good.answer.values
    )
    forged.refused("does not answer this challenge")


def test_an_unrestricted_key_is_refused_though_its_tpm_vouches_for_it(tpm, good, monkeypatch):
    attributes = tpm_attester._ATTRIBUTES.replace("|restricted", "")
    monkeypatch.setattr(tpm_attester, "_ATTRIBUTES", attributes)
    with pytest.raises(VerificationError, match="is not restricted"):
        Exchange.run(good.appraiser, TpmAttester(tpm.tcti, PCRS))


@pytest.mark.parametrize(
    ("attribute", "reason"),
    [
        ("RESTRICTED", "is not restricted"),
        ("SIGN", "is not a signing key"),
        ("DECRYPT", "can also decrypt"),
        ("FIXED_TPM", "not fixed to its TPM"),
        ("FIXED_PARENT", "not fixed to its parent"),
        ("SENSITIVE_DATA_ORIGIN", "not generated inside"),
    ],
)
def test_each_attribute_of_the_attestation_key_counts(good, attribute, reason):
    area = good.offered.attestation_key
    flipped = int.from_bytes(area[4:8]) ^ Attribute[attribute]
    good.offering(attestation_key=area[:4] + flipped.to_bytes(4) + area[8:]).refused(reason)


@pytest.mark.parametrize("place", [1, 3, 11, 13, 15, 17, 19])
def test_the_attestation_key_does_not_choose_the_algorithm(good, place):
    area = bytearray(good.offered.attestation_key)
    area[place] = 4
    good.offering(attestation_key=bytes(area)).refused("not for ECDSA on P-256")


def test_a_point_off_the_curve_is_refused(good):
    good.offering(attestation_key=good.offered.attestation_key[:-32] + ZERO).refused("not a point")


# Endorsement certificates


def test_an_unknown_root_is_refused_though_it_has_the_pinned_name(good, tmp_path):
    good.pinning([Authority.create(tmp_path).certificate]).refused(NO_CHAIN)


def test_an_intermediate_links_a_chain_and_does_not_end_one(good, authority, endorsement, tmp_path):
    root = with_room_below(authority)
    middle = subordinate(root)
    exchange, links = good.certified(reissue(endorsement, middle)), [middle.certificate]
    assert exchange.pinning([root.certificate], intermediates=links).appraise().kind == "tpm"
    exchange.pinning([root.certificate]).refused(NO_CHAIN)
    stranger = Authority.create(tmp_path).certificate
    exchange.pinning([stranger], intermediates=links).refused(NO_CHAIN)
    # This certificate of the same root allows no authority below it.
    exchange.pinning([authority.certificate], intermediates=links).refused(NO_CHAIN)


def test_a_signing_key_gets_neither_a_challenge_nor_a_token(good, authority, endorsement):
    signing = good.certified(reissue(endorsement, authority, put=[usage("digital_signature")]))
    signing.refused("its key signs")
    with pytest.raises(VerificationError, match="its key signs"):
        good.appraiser.challenge(signing.offer, SECRET)


def test_an_offered_root_is_not_trusted(good, endorsement, tmp_path):
    namesake = Authority.create(tmp_path)
    chain = raw(reissue(endorsement, namesake)) + raw(namesake.certificate)
    good.offering(certificate=chain).refused(NO_CHAIN)


# The ways in which a TPM holds its key and its chain


# swtpm has no RSA 4096.
@pytest.mark.parametrize("kind", KEY_KINDS[1:5], ids=lambda kind: kind.name)
def test_each_kind_of_key_opens_only_its_own_challenge(programs, authority, tmp_path, kind):
    appraiser = appraising([], [authority.certificate], [], {7: [ZERO]})
    with emulated_tpm(tmp_path, authority, kind) as tpm:
        attester = TpmAttester(tpm.tcti, [7])
        exchange = Exchange.run(appraiser, attester)
        assert exchange.appraise().kind == "tpm-emulated"
        other = signed_in_software(exchange, exchange.answer.quote).offer
        with pytest.raises(ConfigError, match="the challenge is for other keys"):
            attester.attest(BINDING, appraiser.challenge(other, SECRET))
        assert leftovers(tpm) == ""


def test_intermediates_are_read_from_the_tpm(programs, authority, tmp_path, caplog):
    root = with_room_below(authority)
    upper = subordinate(root, "CN=upper")
    lower, unrelated = subordinate(upper, "CN=lower"), subordinate(root, "CN=unrelated")
    chain = b"".join(raw(each.certificate) for each in (upper, *[unrelated] * 2, lower))
    appraiser = appraising([root.certificate], [], [], {7: [ZERO]})
    with emulated_tpm(tmp_path, lower, KEY_KINDS[1]) as tpm:
        attester = TpmAttester(tpm.tcti, [7])
        tpm.store(CHAIN_INDICES[0], b"a chain in a format of the maker's own")
        Exchange.run(appraiser, attester).refused('"lower", whose certificate is missing')
        assert "intermediates are not offered" in caplog.text
        tpm.store(CHAIN_INDICES[0], chain[:1100])
        tpm.store(CHAIN_INDICES[1], chain[1100:] + bytes(50))
        exchange = Exchange.run(appraiser, attester)
    assert exchange.appraise().kind == "tpm"
    assert b"unrelated" not in exchange.offer


def certify_own_key(tpm, authority, kind, unique=b""):
    """Certify a key that no standard template gives, and return its template and context."""
    attributes = "fixedtpm|fixedparent|sensitivedataorigin|adminwithpolicy|restricted|decrypt"
    with tools_for(tpm.tcti) as tools:
        tools.run("startauthsession -S trial")
        with tools.flushing("trial"):
            tools.run("policysecret -S trial -c e -L policy")
        create = (
            f"tpm2_createprimary -T {tpm.tcti} -C e -G {kind.algorithm}:null:aes128cfb -L policy "
            f"-a {attributes}|noda --template-data template -c ek.ctx {'-u -' if unique else ''}"
        )
        with tools.flushing():
            subprocess.run(create.split(), input=unique, cwd=tools.folder, check=True)
            tools.run("readpublic -c ek.ctx -f der -o ek.der")
        key = load_der_public_key(tools.read("ek.der"))
        tpm.store(kind.indices[0], raw(authority.endorse(key)))
        return tools.read("template"), tools.read("ek.ctx")


@pytest.mark.parametrize(("kind", "width"), [(KEY_KINDS[0], 256), (KEY_KINDS[1], 64)])
def test_a_key_is_derived_from_a_makers_template_and_nonce(
    programs, authority, tmp_path, kind, width
):
    appraiser = appraising([], [authority.certificate], [], {7: [ZERO]})
    with emulated_tpm(tmp_path, authority, kind) as tpm:
        attester = TpmAttester(tpm.tcti, [7])
        template, _ = certify_own_key(tpm, authority, kind)
        tpm.store(kind.indices[0] + 2, template)
        assert Exchange.run(appraiser, attester).appraise().kind == "tpm-emulated"
        certify_own_key(tpm, authority, kind, b"a nonce".ljust(width, b"\0"))
        tpm.store(kind.indices[0] + 1, b"a nonce")
        assert Exchange.run(appraiser, attester).appraise().kind == "tpm-emulated"


def test_a_key_with_no_known_template_is_found_if_it_is_stored(programs, authority, tmp_path):
    appraiser = appraising([], [authority.certificate], [], {7: [ZERO]})
    with emulated_tpm(tmp_path, authority, KEY_KINDS[1]) as tpm, tools_for(tpm.tcti) as tools:
        attester = TpmAttester(tpm.tcti, [7])
        tools.write("ek.ctx", certify_own_key(tpm, authority, KEY_KINDS[1])[1])
        with pytest.raises(ConfigError, match="does not have the P-256 key"):
            Exchange.run(appraiser, attester)
        with tools.flushing():
            tools.run("evictcontrol -c ek.ctx 0x81010002")
        assert Exchange.run(appraiser, attester).appraise().kind == "tpm-emulated"


# Malformed bytes


def test_an_even_modulus_gets_no_challenge(good, endorsement):
    modulus = endorsement.public_key().public_numbers().n
    offer = good.offer.replace(modulus.to_bytes(256), (modulus - 1).to_bytes(256))
    with pytest.raises(VerificationError, match="not a valid RSA key"):
        good.appraiser.challenge(offer, SECRET)


def test_a_name_of_the_wrong_string_type_is_refused(good):
    bit_string = good.offer.replace(b"\x0c\x14secagg", b"\x03\x14\x00ecagg")
    replace(good, offer=bit_string).refused(
        "its endorsement certificate cannot be read: .* malformed"
    )


@pytest.mark.parametrize("part", ["offer", "evidence"])
def test_a_message_of_the_wrong_length_is_refused(good, part):
    whole = getattr(good, part)
    replace(good, **{part: whole + b"\0"}).refused(f"its {part} has bytes left over")
    replace(good, **{part: whole + bytes(MAX_MESSAGE_BYTES)}).refused(f"its {part} is longer than")
    for length in range(len(whole)):
        replace(good, **{part: whole[:length]}).refused(f"its {part} is cut short")


@pytest.mark.filterwarnings("ignore")  # cryptography warns of odd certificates
@pytest.mark.parametrize("part", ["offer", "evidence"])
def test_no_byte_can_change_unnoticed(good, part):
    whole = getattr(good, part)
    for place in range(len(whole)):
        for bits in (0x01, 0x0F):
            changed = whole[:place] + bytes([whole[place] ^ bits]) + whole[place + 1 :]
            replace(good, **{part: changed}).refused("^its ")
            with suppress(VerificationError):
                good.appraiser.challenge(changed, SECRET)


# Configuration


@pytest.mark.parametrize(
    ("pcrs", "reason"),
    [
        ({}, "at least one PCR"),
        *(({pcr: [ZERO]}, f"PCR {pcr} proves nothing") for pcr in (-1, 16, 20, 23, 24)),
        ({7: []}, "one or more allowed values"),
        ({7: [bytes(20)]}, "of 32 bytes"),
    ],
)
def test_references_that_prove_nothing_are_refused(authority, pcrs, reason):
    with pytest.raises(ConfigError, match=reason):
        appraising([authority.certificate], [], [], pcrs)


def test_an_appraiser_needs_roots_of_one_kind_each(authority):
    with pytest.raises(ConfigError, match="at least one endorsement root"):
        appraising([], [], [authority.certificate], REFERENCES)
    renewed = reissue(authority.certificate, authority)
    with pytest.raises(ConfigError, match="listed both"):
        appraising([authority.certificate], [renewed], [], REFERENCES)


# The attester


def test_the_attester_leaves_nothing_in_the_tpm(good, tpm):
    assert leftovers(tpm) == ""


@pytest.mark.parametrize("encoding", ["PEM", "DER"])
def test_the_certificate_can_come_from_a_file(tpm, authority, endorsement, tmp_path, encoding):
    renewed = reissue(endorsement, authority)
    (tmp_path / "ek").write_bytes(renewed.public_bytes(getattr(Encoding, encoding)))
    offer = Offer.parse(TpmAttester(tpm.tcti, PCRS, tmp_path / "ek").offer())
    assert offer.certificate == renewed.public_bytes(Encoding.DER)


def test_a_missing_or_broken_certificate_is_explained(tpm, tmp_path, monkeypatch):
    attester = TpmAttester(tpm.tcti, PCRS, tmp_path / "ek")
    with pytest.raises(ConfigError, match="cannot read"):
        attester.offer()
    (tmp_path / "ek").write_bytes(b"\x30\x82\x01\x00")
    with pytest.raises(ConfigError, match="ek: a certificate is malformed"):
        attester.offer()
    monkeypatch.setattr(tpm_attester, "KEY_KINDS", KEY_KINDS[1:])
    with pytest.raises(ConfigError, match="get it from the maker"):
        TpmAttester(tpm.tcti, PCRS).offer()


@pytest.mark.parametrize(("tcti", "pcrs"), [("", [0]), (":x", [0]), ("x", []), ("x", [24])])
def test_the_attester_needs_a_named_tpm_and_pcrs_that_exist(tcti, pcrs):
    with pytest.raises(ConfigError):
        TpmAttester(tcti, pcrs)


def test_a_malformed_challenge_never_reaches_the_tpm(tpm):
    with pytest.raises(VerificationError, match="its challenge is cut short"):
        TpmAttester(tpm.tcti, PCRS).attest(BINDING, b"\xff\xff")


def test_a_missing_tpm_is_explained(programs, tmp_path):
    with pytest.raises(ConfigError, match="cannot reach a TPM"):
        TpmAttester(f"device:{tmp_path}/tpmrm0", PCRS).offer()


def test_missing_programs_are_named(authority, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="package tpm2-tools"):
        TpmAttester(f"device:{tmp_path}/tpmrm0", PCRS).offer()
    with (
        pytest.raises(ConfigError, match="swtpm and tpm2-tools"),
        emulated_tpm(tmp_path, authority),
    ):
        pass


@pytest.mark.parametrize(
    ("script", "timeout", "reason"),
    [("exec sleep 9", 0.1, "did not answer"), ("echo secret; exit 3", 9, r"\(exit status 3\)")],
    ids=["hangs", "fails"],
)
def test_a_failing_tool_is_reported_without_its_output(
    tmp_path, monkeypatch, script, timeout, reason
):
    (tmp_path / "tpm2_getcap").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "tpm2_getcap").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(tpm_attester, "_TIMEOUT", timeout)
    with pytest.raises(ConfigError, match=reason) as caught:
        TpmAttester(f"device:{tmp_path}/tpmrm0", PCRS).offer()
    assert "secret" not in str(caught.value)


# The emulator


def traces(tcti):
    """The emulator's folder of sockets, if it still exists, and the processes that name it."""
    sockets = Path(tcti.partition("=")[2]).parent
    found = [sockets] if sockets.exists() else []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [command] if bytes(sockets) in command.read_bytes() else []
    return found


def test_a_deep_folder_holds_one_tpm_across_reboots(programs, authority, tmp_path):
    folder = tmp_path / ("deep, " * 30)
    keys = []
    for _ in range(2):
        with emulated_tpm(folder, authority) as tpm:
            assert tpm.read([0]) == {0: ZERO}
            tpm.extend(0, b"firmware")
            keys.append(Offer.parse(TpmAttester(tpm.tcti, PCRS).offer()).attestation_key)
        assert traces(tpm.tcti) == []
    assert keys[0] == keys[1]


def test_an_emulator_that_cannot_start_says_why(programs, authority, tmp_path, monkeypatch):
    (tmp_path / "swtpm").write_text("#!/bin/sh\necho no room >&2\n")
    (tmp_path / "swtpm").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(ConfigError, match="start: no room"), emulated_tpm(tmp_path, authority):
        pass


def test_the_emulator_ends_when_its_parent_is_killed(programs, tmp_path):
    script = (
        "import sys, pathlib\n"
        "from secagg.identity.tpm_emulator import Authority, emulated_tpm\n"
        "folder = pathlib.Path(sys.argv[1])\n"
        "with emulated_tpm(folder, Authority.create(folder)) as tpm:\n"
        "    print(tpm.tcti, flush=True)\n"
        "    sys.stdin.read()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as parent:
        tcti = parent.stdout.readline().strip()
        assert len(traces(tcti)) == 3
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 10
    while traces(tcti) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert traces(tcti) == []


def test_a_reference_can_name_the_one_machine(good, tampered, authority, endorsement):
    another = x509.load_der_x509_certificate(tampered.offered.certificate)
    mine, theirs = (
        appraising([], [authority.certificate], [], REFERENCES, [chip])
        for chip in (endorsement, another)
    )
    assert replace(good, appraiser=mine).appraise().kind == "tpm-emulated"
    replace(good, appraiser=theirs).refused("not one of those listed")
