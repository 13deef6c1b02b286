"""An experiment's emulated TPMs: one for each site, with its organisation's issuer beside it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tomli_w

from secagg.errors import ConfigError
from secagg.identity.evidence import EVERYONE, allowed_kinds
from secagg.identity.tpm_emulator import Authority, emulated_tpm
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.services.issuer import serving
from secagg.services.renewal import renewing
from secagg.storage.party_folder import party_folder, update_policy

_PCR = 7


@contextmanager
def attested(plan: Plan, tampered: int, federation: Path, scratch: Path) -> Iterator[None]:
    """The last `tampered` sites boot something else than their issuers expect."""
    everyone = (COORDINATOR, *plan.members)
    wanted = {name: allowed_kinds(plan.evidence, name) for name in everyone}
    if unmet := [n for n in everyone if not {"software", "tpm-emulated"} & set(wanted[n])]:
        raise ConfigError(
            f"identity.evidence: `secagg run` can give {unmet[0]} only software or tpm-emulated"
        )
    emulated = [name for name in everyone if "tpm-emulated" in wanted[name]]
    altered = list(plan.sites)[len(plan.sites) - tampered :]
    if not set(altered) <= set(emulated):
        raise ConfigError("identity.tampered: those sites need tpm-emulated in identity.evidence")
    if not emulated:
        yield
        return
    with ExitStack() as stack:
        authority = Authority.create(scratch / "maker")
        for name in everyone:  # whoever runs the config speaks for every party's policy
            update_policy(party_folder(federation, name), evidence=plan.evidence)
        for name in emulated:
            folder = scratch / "tpm" / name
            tpm = stack.enter_context(emulated_tpm(folder, authority))
            tpm.extend(_PCR, b"the approved boot loader")
            values = {"kind": "tpm", "emulator_roots": [str(authority.path)]}
            pcrs = {str(_PCR): [tpm.read([_PCR])[_PCR].hex()]}
            references = folder / "references.toml"
            references.write_text(tomli_w.dumps({"members": {EVERYONE: {**values, "pcrs": pcrs}}}))
            if name in altered:
                tpm.extend(_PCR, b"something else")
            address = stack.enter_context(
                serving(federation / "roots" / name, references, "127.0.0.1:0")
            )
            own = party_folder(federation, name)
            update_policy(own, attestation={"issuer": address, "kind": "tpm", "tcti": tpm.tcti})
            stack.enter_context(renewing(own))
        yield
