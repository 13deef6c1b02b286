"""The commands that start a federation from nothing, and that let an organisation in or out."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from secagg.cli import serving
from secagg.enrolment.home import SITE, Home
from secagg.enrolment.invitation import LINK, Invitation, Link
from secagg.enrolment.public_files import Bulletin
from secagg.errors import ConfigError
from secagg.identity.tokens import Role
from secagg.protocol.plan import COORDINATOR, REFEREE, RELAY
from secagg.services.events import LogFormat
from secagg.storage import party_folder as files
from secagg.storage.disk import write_private
from secagg.transports.addresses import host_and_port

INVITATION = "invitation.txt"
_ROLE_OPTIONS = {REFEREE: "--referee", RELAY: "--serve-relay"}

HomeFolder = Annotated[
    Path, typer.Option("--dir", help="The folder for the organisation's keys on this machine.")
]
_Name = Annotated[
    str | None, typer.Option(help="The organisation's name, in lower case. Needed the first time.")
]
_Org = Annotated[
    Path | None,
    typer.Option(metavar="BULLETIN", help="Your organisation's, if its root is kept elsewhere."),
]


def host(
    name: _Name = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where the others reach this machine.")
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where it listens.",
            show_default="0.0.0.0, with the port of --address",
        ),
    ] = None,
    referee: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The referee, for jobs that have one.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            min=1,
            help="How long to wait for the sites to connect, and for each reply.",
            show_default="600",
        ),
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="PEM", help="Your own certificate, with its chain.")
    ] = None,
    key: Annotated[Path | None, typer.Option(metavar="PEM", help="That certificate's key.")] = None,
    authority: Annotated[
        str | None,
        typer.Option(
            metavar="PEM|system", help="Who signed the certificate that is shown at --address."
        ),
    ] = None,
    org: _Org = None,
    folder: HomeFolder = Path(),
    metrics: serving.Metrics = "127.0.0.1:9464",
    page: serving.Page = None,
    log: serving.LogFile = None,
    log_format: serving.LogAs = LogFormat.TEXT,
) -> None:
    """Start a federation and run its jobs, until stopped. It remembers how the others reach it."""
    from secagg.services.board import hosting

    own = folder / COORDINATOR
    earlier = hosting.Hosting.find(own)
    if address and not listen and not (earlier and earlier.address == address):
        listen = f"0.0.0.0:{host_and_port('--address', address)[1]}"
    if certificate and not authority and not (earlier and earlier.authorities is not None):
        authority = hosting.SYSTEM
    settings = hosting.Hosting.settled(
        earlier,
        address=address,
        listen=listen,
        referee=referee,
        timeout=timeout,
        certificate=certificate and certificate.absolute(),
        key=key and key.absolute(),
        authorities=authority and hosting.read_authorities(authority),
    )
    if not _enrolled(Home(folder), "coordinator", name, org):
        return
    settings.write(own / hosting.HOSTING)
    if earlier is None or earlier.place(own) != settings.place(own):
        if earlier:
            print("the address or the certificate is new, so all must `secagg join` again")
        _hand_out(own, shown=sys.stdout.isatty())  # a service's output goes to a log
    serving.start_coordinator(own, settings.listen, metrics, page, log, log_format)


def invite(folder: HomeFolder = Path()) -> None:
    """Print a new invitation. Up to 32 organisations can join with it, in the next 7 days."""
    from secagg.services.board.hosting import HostedBoard

    print(HostedBoard(folder / COORDINATOR).invite().text())


def remove(
    name: Annotated[str, typer.Argument(help="The organisation's name.")],
    folder: HomeFolder = Path(),
) -> None:
    """Take an organisation off the board, so that new jobs leave it out. Ends all invitations."""
    from secagg.services.board.hosting import HostedBoard

    HostedBoard(folder / COORDINATOR).remove(name)
    (folder / COORDINATOR / INVITATION).unlink(missing_ok=True)
    print(f"removed {name}, and ended every invitation; cancel any open job that names it")


def join(
    invitation: Annotated[
        str | None, typer.Argument(help="Or a file that holds it. Needed the first time.")
    ] = None,
    name: _Name = None,
    data: Annotated[
        Path | None, typer.Option(exists=True, help="The site's own data, for its policy.")
    ] = None,
    weight: Annotated[
        float | None, typer.Option(help="The site's number of examples, for plans to declare.")
    ] = None,
    referee: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Run the referee, listening there, and no site."),
    ] = None,
    serve_relay: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Run a relay, listening there, and no site."),
    ] = None,
    relay: serving.Relay = None,
    org: _Org = None,
    folder: HomeFolder = Path(),
    metrics: serving.SiteMetrics = None,
    log: serving.LogFile = None,
    log_format: serving.LogAs = LogFormat.TEXT,
) -> None:
    """Make this organisation's keys, join a federation, and run its site until stopped."""
    from secagg.services.board.client import link_from
    from secagg.services.board.following import sync

    if referee and serve_relay:
        raise ConfigError("--referee and --serve-relay: run one `secagg join` for each")
    role: Role = "referee" if referee else "relay" if serve_relay else "site"
    own = folder / role
    link = Link.find(own)
    if invitation:
        if Path(invitation).is_file():
            invitation = files.read_file(Path(invitation)).decode("utf-8-sig", "replace")
        invited = Invitation.parse(invitation)
        if not (link and link.is_from(invited)):  # so that a restart needs no coordinator
            link = link_from(invited)
    if link is None:
        for other, option in _ROLE_OPTIONS.items():
            if role == SITE and Link.find(folder / other):
                raise ConfigError(f"this folder runs the {other}: add {option} HOST:PORT")
        raise ConfigError("give the invitation that the coordinator's operator sent you")
    if role != SITE and (data or weight or metrics or relay):
        raise ConfigError(
            f"{_ROLE_OPTIONS[role]}: --data, --weight, --metrics and --relay are for a site"
        )
    for option, address in (("--serve-relay", serve_relay), ("--relay", relay)):
        if address:  # now, since a relay listens only once it has a job
            host_and_port(option, address)
    if not _enrolled(Home(folder), role, name, org, weight):
        return
    if data and files.read_policy(own).data != str(data.absolute()):
        files.update_policy(own, data=str(data.absolute()))
    if link != (earlier := Link.find(own)):
        link.write(own / LINK)
        try:
            sync(own)
        except BaseException:  # so the same command can be tried again, and is checked again
            earlier.write(own / LINK) if earlier else (own / LINK).unlink()
            raise
        print(f"{files.read_party_key(own)[0]} has joined at {link.address}", flush=True)
    if referee:
        serving.serve_referee(own, referee, log, log_format)
    elif serve_relay:
        serving.start_relay(own, link.address, serve_relay, log, log_format)
    else:
        serving.start_site(own, link.address, relay, metrics, log, log_format)


def _enrolled(
    home: Home,
    role: Role,
    name: str | None,
    org: Path | None,
    weight: float | None = None,
) -> bool:
    """Make and enrol the party's keys. Returns False if a root elsewhere must do the latter."""
    own = home.path / role
    exists = (own / files.OWN_ROOT).exists()
    if name is None and exists:
        name = files.read_party_key(own)[0]
    elsewhere = org or (exists and not home.holds_root_of(own))
    if elsewhere and weight:
        raise ConfigError("--weight: give it to `secagg org enrol`, where the root is")
    if org:
        bulletin = Bulletin.read_signed(org)
        if request := home.enrol_from_afar(role, name or bulletin.name, bulletin):
            print(f"wrote {request}: have {bulletin.name}'s root enrol it (`secagg org enrol`),")
            print("and run this command again with the bulletin that it writes")
        return request is None
    if elsewhere:
        home.require_own_bulletin(own)
    else:
        home.enrol(role, name, weight)
    return True


def _hand_out(own: Path, *, shown: bool) -> None:
    from secagg.services.board.hosting import INVITATION_DAYS, HostedBoard

    text = HostedBoard(own).invite().text()
    write_private(own / INVITATION, f"{text}\n".encode())
    print(f"the invitation, good for {INVITATION_DAYS} days, is in {own / INVITATION}")
    if shown:
        print(f"\n  {text}\n")
