"""The commands that check an audit log, a token or a TPM's certificate."""

from pathlib import Path
from typing import Annotated

import typer


def verify_audit(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's results.")],
    trust: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROOT",
            help="A root's fingerprint, or its bulletin. Repeat it for each organisation.",
        ),
    ] = None,
    receipts: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="A site's receipts, or a folder. May be repeated."),
    ] = None,
) -> None:
    """Check offline whose updates were accepted. Exits 0 only for a sound, finished log."""
    from secagg.reports.auditing import audit

    for finding in audit(folder, trust or (), receipts or ()):
        print(finding)


def inspect_token(
    token: Annotated[Path, typer.Argument(help="A token's file, or the folder of its holder.")],
    at: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="The party that judges it.", show_default="its holder"),
    ] = None,
) -> None:
    """Explain a token. Exits 1 if it would be refused, and says why."""
    from secagg.services.inspection import inspect

    for finding in inspect(token, at):
        print(finding)


def renew_token(folder: Annotated[Path, typer.Argument(help="The party's own folder.")]) -> None:
    """Show evidence to the issuer that the policy names, for a token. Services do so themselves."""
    from secagg.services.renewal import renew

    print(renew(folder))


def check_endorsement(
    certificate: Annotated[
        Path, typer.Argument(metavar="CERT", help="A TPM's endorsement certificate, in DER or PEM.")
    ],
    root: Annotated[
        list[Path], typer.Option(metavar="FILE", help="A maker's root. May be repeated.")
    ],
    intermediate: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Certificates between the two. May be repeated."),
    ] = None,
) -> None:
    """Say whether an issuer would accept a TPM's certificate. Exits 1 if not, and says why."""
    from secagg.enrolment.references import explain_endorsement

    for finding in explain_endorsement(certificate, root, intermediate or ()):
        print(finding)
