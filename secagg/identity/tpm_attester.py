"""The holder's side of TPM evidence, which drives its own TPM through tpm2-tools.

Both keys are primary keys, which a TPM derives anew from its seed whenever asked. So we store
nothing, in the TPM or on disk, and `attest` finds the key that `offer` showed.
"""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from cryptography.hazmat.primitives.serialization import load_der_public_key

from secagg.errors import ConfigError, VerificationError, logger, printable
from secagg.identity.certificates import Certificate, read_certificates
from secagg.identity.endorsement import KEY_KINDS, Endorsement
from secagg.identity.tpm_structures import MAX_MESSAGE_BYTES, Answer, Challenge, Offer, Template
from secagg.validation import reading_file

CHAIN_INDICES = range(0x01C00100, 0x01C00200)  # a maker's intermediates, one after another

# Where a maker keeps a template that differs from the standard one. Its nonce is one index lower.
_TEMPLATE_INDICES = {"rsa": 0x01C00004, "ecc": 0x01C0000C}
_COORDINATE_BUFFER_BYTES = 128  # TPM2_MAX_ECC_KEY_BYTES
_ENDORSEMENT_HANDLES = range(0x81010000, 0x81010100)  # where a maker may have stored the key
_TIMEOUT = 180  # seconds; a discrete chip can search for an RSA key for over a minute
_PCRS = range(24)
_CREDENTIAL_HEADER = bytes.fromhex("badcc0de00000001")  # the tools' magic number and version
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

    def handles(self, kind: str) -> list[int]:
        return sorted(int(word, 16) for word in self.run(f"getcap handles-{kind}").split()[1::2])

    def stored(self, index: int) -> bytes:
        self.run(f"nvread {index:#x} -o stored")
        return self.read("stored")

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
    """`certificate` is a PEM or DER file, used instead of the first one that the TPM holds."""

    def __init__(self, tcti: str, pcrs: Sequence[int], certificate: Path | None = None) -> None:
        # Given no name, the tools would try every TPM that they know of, network ports included.
        if not tcti.partition(":")[0].strip():
            raise ConfigError("name the TPM to use, such as device:/dev/tpmrm0")
        self._tcti = tcti
        self._selection = selection(pcrs)
        self._certificate = certificate

    def offer(self) -> bytes:
        with tools_for(self._tcti) as tools:
            endorsement = self._endorsement(tools)
            with tools.flushing():
                _create_attestation_key(tools)
            chain = b"".join(each.raw for each in (endorsement.certificate, *endorsement.links))
            if len(chain) > MAX_MESSAGE_BYTES:
                raise ConfigError(f"the TPM's certificates exceed {MAX_MESSAGE_BYTES} bytes")
            return Offer(chain, tools.read("ak.pub")[2:]).encode()

    def attest(self, binding: bytes, challenge: bytes) -> bytes:
        """Raises a VerificationError if the issuer's challenge is malformed."""
        credential = _CREDENTIAL_HEADER + Challenge.parse(challenge).encode()
        with tools_for(self._tcti) as tools:
            tools.write("challenge", credential)
            with tools.flushing():
                _create_attestation_key(tools)
            key, takes_password = _endorsement_key(tools, self._endorsement(tools))
            with tools.flushing():
                _activate_credential(tools, key, takes_password)
                tools.run(
                    f"quote -c ak.ctx -g sha256 -l {self._selection} -q {binding.hex()} "
                    "-m quote -s signature -o values -F values",
                    "check that the firmware has enabled the SHA-256 bank of PCRs",
                )
            parts = (tools.read(name) for name in ("credential", "quote", "signature", "values"))
            return Answer(*parts).encode()

    def _endorsement(self, tools: Tools) -> Endorsement:
        indices = tools.handles("nv-index")
        if self._certificate is not None:
            with reading_file(self._certificate):
                source, stored = str(self._certificate), self._certificate.read_bytes()
        elif held := [index for kind in KEY_KINDS for index in kind.indices if index in indices]:
            source, stored = f"NV index {held[0]:#010x}", tools.stored(held[0])
        else:
            raise ConfigError(
                f"the TPM at {self._tcti} holds no endorsement certificate: get it from the maker "
                "as a file, and name that as attestation.certificate"
            )
        try:
            first, *links = read_certificates(stored)
            return Endorsement.of(_linked(first, [*links, *_stored_chain(tools, indices)]))
        except VerificationError as error:
            raise ConfigError(f"{source}: {error}") from None


def _stored_chain(tools: Tools, indices: Sequence[int]) -> list[Certificate]:
    try:
        # A certificate may start in one index and end in the next.
        stored = b"".join(tools.stored(index) for index in indices if index in CHAIN_INDICES)
        return read_certificates(stored) if stored else []
    except (VerificationError, ConfigError) as error:
        # Some makers keep other things there, and the issuer may have the intermediates itself.
        logger.warning("secagg: the TPM's own intermediates are not offered: %s", error)
        return []


def _linked(first: Certificate, others: Sequence[Certificate]) -> list[Certificate]:
    """Return `first` and those above it: a TPM keeps the chains of all its keys together."""
    chain = {first.raw: first}
    for _ in others:
        issuers = [each.issuer for each in chain.values()]
        chain |= {other.raw: other for other in others if other.subject in issuers}
    return list(chain.values())


def _endorsement_key(tools: Tools, endorsement: Endorsement) -> tuple[str, bool]:
    """Return what the tools call the certified key, and whether it takes the empty password."""
    for key in _candidates(tools, endorsement.kind.algorithm):
        with tools.flushing():
            described = tools.run(f"readpublic -c {key} -f der -o ek.der")
        if load_der_public_key(tools.read("ek.der")) == endorsement.key:
            return key, "userwithauth" in described
    raise ConfigError(
        f"the TPM at {tools.tcti} does not have the {endorsement.kind.name} key that the "
        "endorsement certificate names: check that the certificate is this TPM's"
    )


def _candidates(tools: Tools, algorithm: str) -> Iterator[str]:
    """Stored keys come first, since a chip is slow to derive one."""
    yield from (
        f"{each:#x}" for each in tools.handles("persistent") if each in _ENDORSEMENT_HANDLES
    )
    indices = tools.handles("nv-index")
    if (index := _TEMPLATE_INDICES.get(algorithm, 0)) in indices:
        nonce = tools.stored(index - 1) if index - 1 in indices else None
        _derive(tools, algorithm, Template.parse(tools.stored(index), nonce))
        yield "ek.ctx"
    with tools.flushing():
        tools.run(f"createek -G {algorithm} -c ek.ctx")
    yield "ek.ctx"


def _derive(tools: Tools, algorithm: str, template: Template) -> None:
    """`createek --template` would do, but 5.4 fails with no nonce, and misreads one."""
    # The tool reads this file as a C union: each buffer follows its length.
    buffers = (
        len(part).to_bytes(2, "little") + part.ljust(_COORDINATE_BUFFER_BYTES, b"\0")
        for part in template.unique
    )
    tools.write("unique", b"".join(buffers))
    tools.write("policy", template.policy)
    with tools.flushing():
        tools.run(
            f"createprimary -C e -g sha256 -G {algorithm}:null:aes128cfb -u unique -c ek.ctx "
            f"-a {template.attributes:#x} {'-L policy' if template.policy else ''}"
        )


def _create_attestation_key(tools: Tools) -> None:
    tools.run(
        f"createprimary -C e -g sha256 -G ecc256:ecdsa-sha256:null -a {_ATTRIBUTES} "
        "-c ak.ctx -o ak.pub",
        "the endorsement hierarchy must be enabled and have no password",
    )


def _activate_credential(tools: Tools, key: str, takes_password: bool) -> None:
    activate = f"activatecredential -c ak.ctx -C {key} -i challenge -o credential"
    advice = "the challenge is for other keys"
    if takes_password:
        tools.run(activate, advice)
        return
    # The two oldest templates allow only a session that meets their policy.
    tools.run("startauthsession --policy-session -S session.ctx")
    with tools.flushing("session.ctx"):
        tools.run("policysecret -S session.ctx -c e")
        tools.run(f"{activate} -P session:session.ctx", advice)
