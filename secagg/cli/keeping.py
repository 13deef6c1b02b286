"""The command that makes a backup."""

from pathlib import Path
from typing import Annotated

import typer


def backup(
    file: Annotated[Path, typer.Argument(help="The .tar.gz to write. It will hold private keys.")],
    folder: Annotated[
        Path, typer.Option("--dir", help="A root's or a party's folder, or one that holds some.")
    ] = Path(),
) -> None:
    """Save this machine's keys, policies, counts and models, even while its services run."""
    from secagg.services.backup import back_up

    print(f"wrote {', '.join(back_up(folder, file))} to {file}")
    print("it holds private keys: encrypt it, and restore it with `tar -xzf` in an empty folder")
