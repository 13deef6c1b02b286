"""The secagg command, called in this process, and a federation set up with it."""

from pathlib import Path

from click.testing import CliRunner
from typer.main import get_command

from secagg.cli.main import app

SITES = ("north", "east", "west")
_COMMAND = get_command(app)  # which Typer's own runner would build anew for every call


def secagg(line, answer=None, status=0):
    """Gives what it printed. Its errors are raised."""
    words = [str(each) for word in line.split() for each in _expanded(word)]
    result = CliRunner().invoke(_COMMAND, words, input=answer, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def _expanded(word):
    return sorted(Path().glob(word)) if "*" in word else [word]


def enrol_everyone():
    """In the working folder: NAME-root and NAME for each site, and hub for the coordinator."""
    for name in SITES:
        secagg(f"org init {name}-root --name {name}")
        secagg(f"site init {name} --name {name} --org {name}.bulletin.json")
        secagg(f"org enrol {name}-root {name}.request.json")
    secagg("coordinator init hub --org north.bulletin.json")
    secagg("org enrol north-root coordinator.request.json")


def agree(settings="", plan="plan.json"):
    secagg(f"plan propose local *.bulletin.json --set attack.count=0 --out {plan} {settings}")
    for name in SITES:
        secagg(f"plan sign {name}-root {plan} --yes")
    for folder in ("hub", *SITES):
        secagg(f"accept {folder} *.bulletin.json")
