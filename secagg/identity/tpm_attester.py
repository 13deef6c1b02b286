"""The holder's side of TPM evidence, which drives its own TPM through tpm2-tools.

Both keys are primary keys, which a TPM derives anew from its seed whenever asked. So nothing is
stored, in the TPM or on disk, and `attest` finds the key that `offer` showed.
"""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from secagg.errors import ConfigError, printable
from secagg.identity.tpm_structures import MAX_MESSAGE_BYTES, Answer, Challenge, Offer
from secagg.validation import reading_file

CERTIFICATE_INDEX = "0x01c00002"  # where makers store the RSA 2048 endorsement certificate

_TIMEOUT = 180  # seconds; a discrete chip can search for an RSA key for over a minute
_PCRS = range(24)
_CREDENTIAL_HEADER = bytes.fromhex("badcc0de00000001")  # the tools' magic number and version
_LONG_SEQUENCE = b"\x30\x82"  # how DER starts a certificate, before two bytes of length
# noda: the key has no password, so it need not stop working when the TPM locks out guessers.
_ATTRIBUTES = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|sign"


@dataclass(frozen=True)
class Tools:
    """tpm2-tools, aimed at one TPM, with a private folder for the files that they exchange."""

    tcti: str
    folder: Path

    def run(self, command: str, advice: str = "") -> str:
        """`command` is split at spaces. It never holds a secret, which others could see in `ps`."""
        name, *arguments = f"tpm2_{command}".split()
        try:
            done = subprocess.run(
                [name, "-T", self.tcti, *arguments],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT,
            )
        except OSError as error:
            raise ConfigError(
                f"cannot run {name} ({error.strerror}): install the Debian package tpm2-tools"
            ) from None
        except subprocess.TimeoutExpired:
            raise ConfigError(f"the TPM at {self.tcti} did not answer in {_TIMEOUT} s") from None
        if done.returncode == 0:
            return done.stdout
        if "Could not load tcti" in done.stderr:
            raise ConfigError(
                f"cannot reach a TPM at {self.tcti}: check that it exists and that this user may "
                "open it (a device usually belongs to the group tss)"
            )
        # Only a diagnostic is repeated: standard output can hold the credential.
        faults = (line[7:] for line in done.stderr.splitlines() if line.startswith("ERROR: "))
        fault = printable(next(faults, f"exit status {done.returncode}"))
        raise ConfigError(f"{name} failed on {self.tcti} ({fault}){advice and ': '}{advice}")

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        (self.folder / name).write_bytes(data)

    @contextmanager
    def flushing(self, what: str = "--transient-object") -> Iterator[None]:
        """A TPM has about three slots. Without a resource manager, nobody else frees them."""
        try:
            yield
        finally:
            # A failure here must not hide the error that explains it.
            with suppress(ConfigError):
                self.run(f"flushcontext {what}")


@contextmanager
def tools_for(tcti: str) -> Iterator[Tools]:
    with TemporaryDirectory(prefix="secagg-tpm-") as folder:
        yield Tools(tcti, Path(folder))


def selection(pcrs: Sequence[int]) -> str:
    if not pcrs or any(pcr not in _PCRS for pcr in pcrs):
        raise ConfigError("a TPM needs one or more PCRs to read, each from 0 to 23")
    return "sha256:" + ",".join(str(pcr) for pcr in sorted(set(pcrs)))


class TpmAttester:
    """`certificate` is a PEM or DER file, for a TPM that does not hold its own."""

    def __init__(self, tcti: str, pcrs: Sequence[int], certificate: Path | None = None) -> None:
        # Given no name, the tools would try every TPM that they know of, network ports included.
        if not tcti.partition(":")[0].strip():
            raise ConfigError("name the TPM to use, such as device:/dev/tpmrm0")
        self._tcti = tcti
        self._selection = selection(pcrs)
        self._certificate = certificate

    def offer(self) -> bytes:
        with tools_for(self._tcti) as tools:
            certificate = self._endorsement_certificate(tools)
            with tools.flushing():
                _create_attestation_key(tools)
            return Offer(certificate, tools.read("ak.pub")[2:]).encode()

    def attest(self, binding: bytes, challenge: bytes) -> bytes:
        """Raises a VerificationError if the issuer's challenge is malformed."""
        credential = _CREDENTIAL_HEADER + Challenge.parse(challenge).encode()
        with tools_for(self._tcti) as tools:
            tools.write("challenge", credential)
            with tools.flushing():
                _create_attestation_key(tools)
                tools.run("createek -G rsa -c ek.ctx")
            with tools.flushing():
                _activate_credential(tools)
                tools.run(
                    f"quote -c ak.ctx -g sha256 -l {self._selection} -q {binding.hex()} "
                    "-m quote -s signature -o values -F values",
                    "check that the firmware has enabled the SHA-256 bank of PCRs",
                )
            parts = (tools.read(name) for name in ("credential", "quote", "signature", "values"))
            return Answer(*parts).encode()

    def _endorsement_certificate(self, tools: Tools) -> bytes:
        if self._certificate is None:
            tools.run(
                f"nvread {CERTIFICATE_INDEX} -o certificate",
                "if the TPM holds no endorsement certificate, get it from the maker as a file",
            )
            return _bare_certificate(tools.read("certificate"), f"NV index {CERTIFICATE_INDEX}")
        with reading_file(self._certificate):
            stored = self._certificate.read_bytes()
        return _bare_certificate(stored, str(self._certificate))


def _bare_certificate(stored: bytes, source: str) -> bytes:
    try:
        if stored.startswith(_LONG_SEQUENCE):
            # An NV index is often larger than the certificate in it.
            der = stored[: 4 + int.from_bytes(stored[2:4])]
            x509.load_der_x509_certificate(der)
        else:
            der = x509.load_pem_x509_certificate(stored).public_bytes(Encoding.DER)
    except (ValueError, x509.InvalidVersion):
        raise ConfigError(f"{source} does not hold a well-formed X.509 certificate") from None
    if len(der) > MAX_MESSAGE_BYTES:
        raise ConfigError(f"the certificate in {source} is longer than {MAX_MESSAGE_BYTES} bytes")
    return der


def _create_attestation_key(tools: Tools) -> None:
    tools.run(
        f"createprimary -C e -g sha256 -G ecc256:ecdsa-sha256:null -a {_ATTRIBUTES} "
        "-c ak.ctx -o ak.pub",
        "the endorsement hierarchy must be enabled and have no password",
    )


def _activate_credential(tools: Tools) -> None:
    # The standard endorsement key takes no password, only a session that meets its policy.
    tools.run("startauthsession --policy-session -S session.ctx")
    with tools.flushing("session.ctx"):
        tools.run("policysecret -S session.ctx -c e")
        tools.run(
            "activatecredential -c ak.ctx -C ek.ctx -P session:session.ctx "
            "-i challenge -o credential",
            "the challenge is for other keys; check that the endorsement certificate is this TPM's",
        )
