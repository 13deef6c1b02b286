"""Runs' folders, written without any training."""

import tomli_w

from secagg.config.schema import Config
from secagg.runs.results import RoundReport, Summary
from secagg.transports.links import LinkReport, Trip

MARKUP = "<img src=x onerror=alert(1)>"
SITES = ("site-0", "site-1", "site-2", "site-3")


def a_round(excluded=(), sites=SITES, failure=None, **metrics):
    return RoundReport(
        round=0,
        status="void" if failure else "completed",
        failure=failure,
        accepted=[] if failure else [site for site in sites if site not in excluded],
        excluded=dict(excluded),
        flagged={},
        warnings=[],
        metrics=metrics,
        model_sha256=None,
    )


def write_run(folder, *rounds, status="completed", **keys):
    folder.mkdir(parents=True)
    usual = {"engine": "inprocess", "sites": 4, "rounds": len(rounds) or 1}
    config = Config.model_validate(usual | keys)
    (folder / "resolved.toml").write_text(tomli_w.dumps(config.model_dump(exclude_none=True)))
    rounds = [each.model_copy(update={"round": n}) for n, each in enumerate(rounds, 1)]
    deployed = bool(rounds) and "bath" in rounds[0].accepted
    Summary(status=status, deployed=deployed, rounds=rounds).write(folder)
    with (folder / "links.jsonl").open("w") as file:
        for each in rounds:
            trips = [
                Trip(site="referee", step=step, seconds=0.5, request_bytes=100, reply_bytes=50)
                for step in ("judge", "tally judge", "tally open")
            ]
            link = LinkReport(round=each.round, seconds=each.round, trips=trips, flags={})
            print(link.model_dump_json(), file=file)
    return folder
