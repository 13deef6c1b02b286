"""Emulated TPMs for tests and experiments. Their keys lie in files, so they protect nothing."""

import select
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from tempfile import mkdtemp
from typing import Self, cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_public_key

from secagg.crypto.hashing import sha256
from secagg.errors import ConfigError, printable
from secagg.identity.endorsement import ENDORSEMENT_PURPOSE, KEY_KINDS, TPM_MANUFACTURER, KeyKind
from secagg.identity.tpm_attester import selection, tools_for
from secagg.identity.tpm_structures import split_values

_START_TIMEOUT = 20  # seconds
_INDEX_BYTES = 1024  # more than the certificate needs, as on many chips
_INDEX_ATTRIBUTES = "ppwrite|ppread|ownerread|authread|no_da|platformcreate"

# `read` returns when we write a line, or when our end of the pipe closes, however we died.
# The shell closes its own output, so that output ends exactly when swtpm does.
_SUPERVISOR = """
swtpm socket --tpm2 --tpmstate dir=. --flags not-need-init,startup-clear \
    --server "type=unixio,path=$1/tpm" --ctrl "type=unixio,path=$1/tpm.ctrl" 2>swtpm.log &
exec >&-
read -r line
kill -KILL $! 2>/dev/null
wait
rm -r "$1"
"""


@dataclass(frozen=True)
class Authority:
    """A throwaway maker of TPMs. Its key is never written down."""

    path: Path  # of the certificate, in PEM, for an issuer to pin as an emulator root
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey = field(repr=False)

    @classmethod
    def create(cls, folder: Path) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name.from_rfc4514_string("CN=secagg emulated TPMs")
        certificate = (
            _unsigned(name, name, key.public_key())
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage("key_cert_sign"), critical=True)
            .sign(key, hashes.SHA256())
        )
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "emulator-root.pem"
        path.write_bytes(certificate.public_bytes(Encoding.PEM))
        return cls(path, certificate, key)

    def endorse(self, key: CertificatePublicKeyTypes) -> x509.Certificate:
        """Shaped like a maker's: the subject is empty, and the chip is named in an extension."""
        chip = x509.DirectoryName(x509.Name([x509.NameAttribute(TPM_MANUFACTURER, "id:00001014")]))
        usage = (
            "key_agreement" if isinstance(key, ec.EllipticCurvePublicKey) else "key_encipherment"
        )
        return (
            _unsigned(self.certificate.subject, x509.Name([]), key)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(usage), critical=True)
            .add_extension(x509.SubjectAlternativeName([chip]), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ENDORSEMENT_PURPOSE]), critical=False)
            .sign(self.key, hashes.SHA256())
        )


@dataclass(frozen=True)
class EmulatedTpm:
    """A running swtpm."""

    tcti: str

    def extend(self, pcr: int, data: bytes) -> None:
        """Measure `data` as firmware would: the PCR becomes SHA-256(PCR + SHA-256(data))."""
        with tools_for(self.tcti) as tools:
            tools.run(f"pcrextend {pcr}:sha256={sha256(data).hex()}")

    def read(self, pcrs: Sequence[int]) -> dict[int, bytes]:
        with tools_for(self.tcti) as tools:
            tools.run(f"pcrread {selection(pcrs)} -o values")
            return split_values(tuple(sorted(set(pcrs))), tools.read("values"))

    def store(self, index: int, data: bytes) -> None:
        """Put `data` in an NV index, as a maker would."""
        with tools_for(self.tcti) as tools:
            if index in tools.handles("nv-index"):
                tools.run(f"nvundefine {index:#x} -C p")
            tools.write("data", data)
            tools.run(f"nvdefine {index:#x} -C p -s {len(data)} -a {_INDEX_ATTRIBUTES}")
            tools.run(f"nvwrite {index:#x} -C p -i data")


@contextmanager
def emulated_tpm(
    folder: Path, authority: Authority, kind: KeyKind = KEY_KINDS[0]
) -> Iterator[EmulatedTpm]:
    """Run a TPM until the block ends. A folder used before gives the same one, after a reboot."""
    if not shutil.which("swtpm") or not shutil.which("tpm2_createek"):
        raise ConfigError("an emulated TPM needs the Debian packages swtpm and tpm2-tools")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Neither in `folder` nor under TMPDIR, which may be too deep for a socket's 108 characters.
    sockets = mkdtemp(prefix="secagg-swtpm-", dir="/tmp")
    with subprocess.Popen(
        ["/bin/sh", "-c", _SUPERVISOR, "swtpm-supervisor", sockets],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # a signal to our group must not end the shell before swtpm
    ) as supervisor:
        try:
            _await_socket(supervisor, f"{sockets}/tpm", folder / "swtpm.log")
            tpm = EmulatedTpm(f"swtpm:path={sockets}/tpm")
            _store_certificate(tpm, authority, kind)
            yield tpm
        finally:
            # Closing the pipe would not do, because a forked child may hold it too.
            supervisor.communicate(b"\n")


def _await_socket(supervisor: subprocess.Popen[bytes], path: str, log: Path) -> None:
    deadline = time.monotonic() + _START_TIMEOUT
    output = select.poll()
    if supervisor.stdout is not None:
        output.register(supervisor.stdout, select.POLLHUP)
    while time.monotonic() < deadline and not output.poll(10):
        with socket.socket(socket.AF_UNIX) as probe:
            if Path(f"{path}.ctrl").exists() and probe.connect_ex(path) == 0:
                return
    said = log.read_text(errors="replace").strip() if log.exists() else f"cannot write {log}"
    raise ConfigError(f"swtpm did not start: {printable(said)}")


def _store_certificate(tpm: EmulatedTpm, authority: Authority, kind: KeyKind) -> None:
    with tools_for(tpm.tcti) as tools, tools.flushing():
        tools.run(f"createek -G {kind.algorithm} -c ek.ctx -u ek.pem -f pem")
        key = cast(CertificatePublicKeyTypes, load_pem_public_key(tools.read("ek.pem")))
    certificate = authority.endorse(key).public_bytes(Encoding.DER)
    tpm.store(kind.indices[0], certificate.ljust(_INDEX_BYTES, b"\xff"))


def _unsigned(
    issuer: x509.Name, subject: x509.Name, key: CertificatePublicKeyTypes
) -> x509.CertificateBuilder:
    # Valid at any time that a simulated clock may show.
    start, end = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    return x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), start, end)


def _key_usage(only: str) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=only == "key_encipherment",
        data_encipherment=False,
        key_agreement=only == "key_agreement",
        key_cert_sign=only == "key_cert_sign",
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
