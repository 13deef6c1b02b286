"""The ends of runs that some site missed, which the coordinator keeps until that site asks.

An ending stands alone: the audit log's opening has the signed plan and the coordinator's token, and
the signed `leave` names the model. So it does not matter which plan either party has by then.
"""

import shutil
from collections import deque
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from pydantic import Field
from starlette.responses import FileResponse, Response

from secagg.audit.records import AUDIT_LOG, ClosingRecord, Line, OpeningRecord, numbered_lines
from secagg.errors import ConfigError, logger
from secagg.storage.disk import copy_public, make_private_folder
from secagg.storage.model_file import MODEL
from secagg.storage.party_folder import (
    NODES,
    PLAN,
    STATE,
    ByName,
    JsonFile,
    parse_plan,
    read_file,
)

ENDINGS_ROUTE = "/secagg/endings"
MOST_ENDINGS = 16

_ENDINGS = f"{STATE}/endings"
_ENDING = "ending.json"
_ABSENT = "absent.json"


class Ending(JsonFile):
    """What a site needs to verify a run's last model."""

    opening: bytes  # the audit log's first line
    leave: bytes


class Missed(JsonFile):
    """The runs whose end a site did not acknowledge."""

    runs: Annotated[
        list[Annotated[str, Field(pattern="^[0-9a-f]{48}$")]], Field(max_length=MOST_ENDINGS)
    ]


def keep_ending(coordinator: Path, out: Path) -> list[str]:
    """Keep the ending of the finished run in `out` if any sites missed it, and return those."""
    with (out / AUDIT_LOG).open("rb") as file:
        lines = (text for _, text in numbered_lines(file))
        first, (last,) = next(lines), deque(lines, maxlen=1)
    opening, closing = Line.split(first).parse(), Line.split(last).parse()
    if not (isinstance(opening, OpeningRecord) and isinstance(closing, ClosingRecord)):
        raise ConfigError(f"{out / AUDIT_LOG} is not the log of a finished run")
    sites = parse_plan(Path(PLAN), opening.plan.encode()).sites.keys()
    nodes = ByName.read(coordinator / NODES).entries
    absent = {site: nodes[site] for site in (sites & nodes.keys()) - set(closing.acknowledgements)}
    if absent:
        make_private_folder(folder := coordinator / _ENDINGS / opening.run)
        copy_public(out / MODEL, folder / MODEL)
        Ending(opening=first, leave=closing.leave).write(folder / _ENDING)
        ByName(entries=absent).write(folder / _ABSENT)  # last, since it makes the rest visible
        for old in sorted(folder.parent.iterdir())[:-MOST_ENDINGS]:
            shutil.rmtree(old)
    return sorted(absent)


def answer_about_endings(path: str, missed: Mapping[str, Path]) -> Response:
    """Answer the signed request of a site that has missed these."""
    match path.removeprefix(ENDINGS_ROUTE).split("/"):
        case [""]:
            return Response(Missed(runs=list(missed)).text())
        case ["", run] if run in missed:
            return FileResponse(missed[run] / _ENDING)
        case ["", run, "model"] if run in missed:
            return FileResponse(missed[run] / MODEL)
    return Response(status_code=HTTPStatus.NOT_FOUND)


def missed_by(coordinator: Path, key: bytes, admitted: Mapping[str, bytes]) -> dict[str, Path]:
    """Return the folder of each ending that the site with this node key missed, by run.

    A site that a later plan leaves out keeps its claim, and one that is revoked loses it.
    """
    missed = {}
    for path in sorted((coordinator / _ENDINGS).glob(f"*/{_ABSENT}"))[-MOST_ENDINGS:]:
        try:
            absent = ByName.read(path).entries
        except ConfigError as error:
            logger.warning("secagg: %s", error)
            continue
        planned = parse_plan(Path(PLAN), read_file(coordinator / PLAN)).sites
        left = {s: own for s, own in absent.items() if s not in planned or admitted.get(s) == own}
        if left != absent:  # for good, since the next plan will not show that it was revoked
            ByName(entries=left).write(path)
        if key in left.values():
            missed[path.parent.name] = path.parent
    return missed
