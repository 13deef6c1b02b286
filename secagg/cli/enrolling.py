"""The commands that make keys, and that pass public files between organisations."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from secagg.cli.running import ConfigName, Overrides
from secagg.config.loading import find_config
from secagg.enrolment import joining
from secagg.enrolment.jobs import plan_code, unconfirmed
from secagg.enrolment.organisation import Organisation, found_organisation, open_organisation
from secagg.enrolment.planning import plan_text
from secagg.enrolment.public_files import Bulletin, Request, read_bulletins
from secagg.enrolment.trust import held_plan
from secagg.errors import ConfigError
from secagg.identity.tokens import Role, date
from secagg.protocol.plan import Plan
from secagg.runs import proposal
from secagg.storage.disk import write_public
from secagg.storage.party_folder import PLAN, open_party, parse_plan, read_file, vouched_until

_Root = Annotated[Path, typer.Argument(metavar="ROOT", help="The organisation's folder.")]
_Folder = Annotated[Path, typer.Argument(help="The party's own folder, which holds its keys.")]
_Name = Annotated[str, typer.Option(help="Lower-case letters, digits, '.', '_' and '-'.")]
_Org = Annotated[Path, typer.Option(metavar="BULLETIN", help="Its own organisation's bulletin.")]
_Bulletins = Annotated[list[Path], typer.Argument(help="Files named ORGANISATION.bulletin.json.")]


def init_organisation(root: _Root, name: _Name) -> None:
    """Make an organisation's root key, unless the folder has one."""
    found_organisation(root, name)
    with _publishing(root) as organisation:
        print(f"{name} has the root {organisation.bulletin.fingerprint}")


def init_site(folder: _Folder, name: _Name, org: _Org) -> None:
    """Make a site's keys, on the site, and the request that its organisation enrols."""
    _init_party(folder, "site", name, org)


def init_coordinator(folder: _Folder, org: _Org) -> None:
    """Make the coordinator's keys, and the request that its organisation enrols."""
    _init_party(folder, "coordinator", "coordinator", org)


def init_referee(folder: _Folder, org: _Org) -> None:
    """Make the referee's keys, and the request that its organisation enrols."""
    _init_party(folder, "referee", "referee", org)


def init_relay(folder: _Folder, name: _Name, org: _Org) -> None:
    """Make a relay's keys, on the relay, and the request that its organisation enrols."""
    _init_party(folder, "relay", name, org)


def enrol(
    root: _Root,
    request: Annotated[Path, typer.Argument(help="A file named NAME.request.json.")],
    weight: Annotated[
        float | None, typer.Option(help="A site's number of examples, for plans to declare.")
    ] = None,
) -> None:
    """Vouch for the keys in a request."""
    asked = Request.read_signed(request)
    with _publishing(root) as organisation:
        organisation.enrol(asked, weight)
        print(f"enrolled {asked.name}, with the key {asked.fingerprint}")


def renew(
    root: _Root,
    days: Annotated[
        float | None, typer.Option(help="How long it is valid.", show_default="as last time, or 30")
    ] = None,
) -> None:
    """Issue fresh tokens and a fresh revocation list."""
    with _publishing(root) as organisation:
        organisation.renew(days)


def revoke(root: _Root, name: Annotated[str, typer.Argument(help="A member's name.")]) -> None:
    """Stop vouching for a member's key, for good."""
    with _publishing(root) as organisation:
        organisation.revoke(name)
        print(f"revoked {name}; this counts wherever the new bulletin is accepted")


def propose(
    config: ConfigName,
    bulletins: _Bulletins,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where the plan goes.")] = Path(PLAN),
) -> None:
    """Write a plan for the members that the bulletins list."""
    found = read_bulletins(bulletins)
    settings = proposal.config_for(find_config(config), overrides or (), found)
    earlier = parse_plan(out, read_file(out)) if out.exists() else None
    plan = proposal.propose(settings, found, earlier)
    if earlier is None:
        write_public(out, plan_text(plan))
    elif earlier != plan:
        raise ConfigError(f"{out} holds another plan: move it away, or choose another --out")
    print(f"wrote {out}, for each organisation to sign")


def sign(
    root: _Root,
    plan: Annotated[Path, typer.Argument(help="The file that `plan propose` wrote.")],
    yes: Annotated[bool, typer.Option("--yes", help="Sign without asking.")] = False,
) -> None:
    """Show a plan in plain words, and sign it if you agree."""
    proposed = parse_plan(plan, read_file(plan))
    with open_organisation(root) as organisation:
        organisation.require_can_sign(proposed)
    print(f"{proposal.in_plain_words(proposed)}\n")
    if proposed.federation in [each.federation for each in organisation.plans if each != proposed]:
        print("This takes the place of a DIFFERENT plan with the same id, which you signed.")
    show_code(organisation.bulletin, proposed, plan_text(proposed))
    if not yes:  # asked without the root's lock, which its issuer needs
        typer.confirm(f"Sign this plan for {organisation.name}?", abort=True)
    with _publishing(root) as organisation:
        organisation.sign(proposed)


def cancel(
    root: _Root, plan: Annotated[Path, typer.Argument(help="A plan, such as one in ROOT/plans.")]
) -> None:
    """Take back a signature on a plan, for good. It counts wherever the bulletin is accepted."""
    text = plan_text(parse_plan(plan, read_file(plan)))
    with _publishing(root) as organisation:
        organisation.cancel(text)


def accept(
    folder: _Folder,
    bulletins: _Bulletins,
    now: Annotated[
        bool, typer.Option("--now", help="Take a new plan at once, though that ends a run.")
    ] = False,
) -> None:
    """Take a signed plan, renewals and revocations from bulletins. A running party sees them."""
    from secagg.services.control import is_in_run

    found = read_bulletins(bulletins)
    note = joining.accept(folder, found, in_run=is_in_run(folder), now=now)
    if not held_plan(folder):
        print("its service passes the bulletin on to the coordinator")
        return
    party, store = open_party(folder)
    print(f"{party.name} is in plan {party.plan.federation}" + f"; {note}" * bool(note))
    try:
        print(f"it is vouched for until {date(vouched_until(folder, party, store))}")
    except ConfigError as error:  # as when the plan wants evidence, which only an issuer can judge
        print(f"it cannot take part yet: {error}")


def show_code(own: Bulletin, plan: Plan, text: bytes) -> None:
    print(*unconfirmed(own, plan).values(), sep="\n")
    print(f"The code of this plan is {plan_code(text)}\n")


def _init_party(folder: Path, role: Role, name: str, org: Path) -> None:
    bulletin = Bulletin.read_signed(org)
    request, key = joining.make_party(folder, role, name, bulletin)
    request.write_signed(key, path := Path(f"{name}.request.json"))
    print(
        f"{name} trusts the root {bulletin.fingerprint}\n{name} has the key {request.fingerprint}"
    )
    print(f"wrote {path}, for {bulletin.name} to enrol")


@contextmanager
def _publishing(root: Path) -> Iterator[Organisation]:
    with open_organisation(root) as organisation:
        yield organisation
        path, revoked = organisation.export(Path()), organisation.bulletin.revocation_list
    print(f"wrote {path}, version {revoked.version}, valid until {date(revoked.expires)}")
