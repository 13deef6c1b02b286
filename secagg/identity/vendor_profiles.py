"""What each vendor's attestation service puts in its tokens, as data."""

from base64 import b64encode, urlsafe_b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Value = str | int | bool
Rules = Mapping[str, Sequence[Value]]  # a claim's dotted path, and the values that it may have


@dataclass(frozen=True)
class Shape:
    """The claims about one kind of hardware. Every claim named here must be present."""

    measurement: str
    nonce: str
    spell: Callable[[bytes], Sequence[str]]  # each way in which the nonce claim may hold a binding
    debug: Rules
    required: Rules
    defaults: Rules = field(default_factory=dict)  # a reference value replaces one of these


@dataclass(frozen=True)
class Profile:
    """What the tokens of one vendor's attestation service look like."""

    algorithm: Literal["ES384", "PS384", "RS256"]
    issuer: str | None
    shapes: tuple[Shape, ...]  # the measurement claim among the reference values picks one
    needs_reference: bool = True
    overall: Rules | None = None  # set if evidence is a bundle: this token, and one per device
    lists: frozenset[str] = frozenset()  # claims that may be lists, of which one item must match
    # A claim that marks a token of a kind that is not read, and what to tell its holder.
    unsupported: Mapping[str, str] = field(default_factory=dict)


def _hex(binding: bytes) -> Sequence[str]:
    return binding.hex(), binding.hex().upper()


def _base64(binding: bytes) -> Sequence[str]:
    return (b64encode(binding).decode(),)


def _base64url(binding: bytes) -> Sequence[str]:
    padded = urlsafe_b64encode(binding).decode()
    return padded, padded.rstrip("=")


def _base64_of_hex(binding: bytes) -> Sequence[str]:
    # Azure's guest library takes text, and encodes it once more.
    return _base64(binding.hex().encode())


_NVIDIA_GPU = Shape(
    measurement="x-nvidia-gpu-driver-version",
    nonce="eat_nonce",
    spell=_hex,
    debug={"dbgstat": ["disabled"]},
    required={
        "secboot": [True],
        "measres": ["success", "Success"],  # NVIDIA's documents have both
        "x-nvidia-gpu-attestation-report-signature-verified": [True],
        "x-nvidia-gpu-attestation-report-nonce-match": [True],
    },
)


def _intel(tee: str, register: str) -> Shape:
    """Version 2 of Intel's token, which nests the claims under the kind of hardware."""
    return Shape(
        measurement=f"{tee}.{tee}_{register}",
        nonce=f"{tee}.attester_held_data",
        spell=_base64,
        debug={f"{tee}.{tee}_is_debuggable": [False]},
        required={},
        # The service also signs for platforms that lack security updates.
        defaults={f"{tee}.attester_tcb_status": ["UpToDate"]},
    )


_INTEL_VERSION_1 = (
    "of Intel's version 1, whose claims are not nested: have the command ask for version 2"
)

_AZURE_VM = Shape(
    measurement="x-ms-isolation-tee.x-ms-sevsnpvm-launchmeasurement",
    nonce="x-ms-runtime.client-payload.nonce",
    spell=_base64_of_hex,
    debug={
        "x-ms-isolation-tee.x-ms-sevsnpvm-is-debuggable": [False],
        "x-ms-azurevm-bootdebug-enabled": [False],
        "x-ms-azurevm-kerneldebug-enabled": [False],
        "x-ms-azurevm-hypervisordebug-enabled": [False],
        "x-ms-azurevm-debuggersdisabled": [True],
    },
    required={
        "x-ms-attestation-type": ["azurevm"],
        "x-ms-isolation-tee.x-ms-attestation-type": ["sevsnpvm"],
        "x-ms-isolation-tee.x-ms-compliance-status": ["azure-compliant-cvm"],
        "secureboot": [True],
    },
)

_AZURE_SGX = Shape(
    measurement="x-ms-sgx-mrenclave",
    nonce="x-ms-sgx-ehd",
    spell=_base64url,
    debug={"x-ms-sgx-is-debuggable": [False]},
    required={"x-ms-attestation-type": ["sgx"]},
)

_GOOGLE_SUPPORT = "submods.confidential_space.support_attributes"
_GOOGLE_SPACE = Shape(
    measurement="submods.container.image_digest",
    nonce="eat_nonce",
    spell=_hex,
    debug={"dbgstat": ["disabled-since-boot"]},
    required={
        "swname": ["CONFIDENTIAL_SPACE"],  # the same issuer also signs for plain VMs
        "hwmodel": ["GCP_AMD_SEV", "GCP_INTEL_TDX"],
        "secboot": [True],
    },
    defaults={_GOOGLE_SUPPORT: ["STABLE"]},
)

PROFILES: Mapping[str, Profile] = {
    "nvidia": Profile(
        "ES384",
        "https://nras.attestation.nvidia.com",
        (_NVIDIA_GPU,),
        needs_reference=False,  # NVIDIA compares the measurements itself, and reports no hash
        overall={"x-nvidia-overall-att-result": [True]},
    ),
    "intel": Profile(
        "PS384",
        "https://portal.trustauthority.intel.com",
        (_intel("tdx", "mrtd"), _intel("sgx", "mrenclave")),
        unsupported={"tdx_mrtd": _INTEL_VERSION_1, "sgx_mrenclave": _INTEL_VERSION_1},
    ),
    "azure": Profile(
        "RS256",
        None,
        (_AZURE_VM, _AZURE_SGX),
        unsupported={
            "x-ms-sevsnpvm-launchmeasurement": "for bare SEV-SNP, which is not supported",
            "tdx_mrtd": "for TDX, which this profile does not support",
        },
    ),
    "google": Profile(
        "RS256",
        "https://confidentialcomputing.googleapis.com",
        (_GOOGLE_SPACE,),
        lists=frozenset({"eat_nonce", "swversion", "google_service_accounts", _GOOGLE_SUPPORT}),
    ),
}
