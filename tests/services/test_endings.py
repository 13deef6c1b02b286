"""A site that misses the end of a run gets the model later, and nobody else does."""

import shutil
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
from flwr.app import ConfigRecord, RecordDict

from secagg import SecureMod
from secagg.engines.local_grid import LocalGrid
from secagg.enrolment import succession, tls
from secagg.protocol.messages import Leave
from secagg.protocol.session import SESSION, Session
from secagg.protocol.wire import Signed
from secagg.reports.auditing import audit
from secagg.services.catching_up import catch_up
from secagg.services.endings import ENDINGS_ROUTE, Ending, keep_ending
from secagg.services.flower_runtime import node_auth
from secagg.storage.model_file import MODEL, model_bytes, read_model, write_model
from secagg.storage.party_folder import open_party
from secagg.tensors.layout import specs_of
from secagg.transports.flower.coordinator import GridCoordinator
from secagg.transports.flower.failures import error_reply
from secagg.transports.flower.records import all_tensors
from tests.commands import SITES, agree, enrol_everyone, secagg
from tests.services.test_interruptions import started_coordinator
from tests.transports.apps import client_app, initial_arrays

PLAN = "--set filter.rule=none"


def run_without_west_at_its_end():
    def mod(message, context, call_next):
        site = SITES[context.node_config["partition-id"]]
        if site == "west" and message.content["secagg"]["step"] == "leave":
            return error_reply(message, "away")
        return SecureMod(site)(message, context, call_next)

    content = RecordDict({"arrays": initial_arrays(), "config": ConfigRecord()})
    model, grid, out = all_tensors(content), LocalGrid(client_app([mod]), 3), Path("out")
    out.mkdir()
    with GridCoordinator(grid, Path("hub"), None, audit=out) as coordinator:
        assert coordinator.run_round("train", content, specs_of(model), "training 1").average
        write_model(out, model_bytes(model))
        coordinator.finish(model, model_bytes(model))
    assert keep_ending(Path("hub"), out) == ["west"]


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """Two federations with the same names have each ended a run. The last one's hub serves."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        for name in ("other", "ours"):
            patch.chdir(tmp_path_factory.mktemp(name, numbered=False))
            enrol_everyone()
            agree(PLAN)
            run_without_west_at_its_end()
        shutil.copytree(Path.cwd(), "../before")
        yield Path.cwd(), started_coordinator(stack)[1].address


@pytest.fixture
def address(ended, monkeypatch):
    yield ended[1]
    for folder in filter(Path.is_dir, Path().iterdir()):
        shutil.rmtree(folder)
    shutil.copytree("../before", Path.cwd(), dirs_exist_ok=True)


def kept():
    return next(Path("hub/state/endings").iterdir())


def fetched(address):
    catch_up(Path("west"), address, set())
    return [path.read_bytes() for path in Path("west").glob(f"models/*/{MODEL}")]


def get(address, site, path):
    headers = node_auth.signed_headers(tls.read_key(Path(site, tls.NODE_KEY)))
    return get_with(address, headers, path)


def get_with(address, headers, path):
    url = f"https://{address}{ENDINGS_ROUTE}{path}"
    return httpx.get(url, headers=headers, verify=tls.pinning(Path("west"))).status_code


@pytest.mark.parametrize("next_plan", [False, True])
def test_the_site_gets_the_model_and_erases_the_runs_secrets(address, next_plan):
    if next_plan:
        agree(f"{PLAN} --set rounds=3", "second.json")
    assert fetched(address) == [Path("out", MODEL).read_bytes()]
    assert Session.load(open_party(Path("west"))[1], SESSION).links == {}
    assert "whole" in list(audit(Path("out"), receipts=[Path("west/receipts.jsonl")]))[-1]


def test_a_site_that_the_next_plan_leaves_out_still_gets_it(address):
    move_on_without_west("third.json")
    assert fetched(address) == [Path("out", MODEL).read_bytes()]


def move_on_without_west(plan):
    secagg("site init south --name south --org east.bulletin.json")
    secagg("org enrol east-root south.request.json")
    bulletins = "north.bulletin.json east.bulletin.json"
    secagg(f"plan propose local {bulletins} --set attack.count=0 {PLAN} --out {plan}")
    for name in ("north", "east"):
        secagg(f"plan sign {name}-root {plan} --yes")
    secagg(f"accept hub {bulletins}")
    assert "west" not in open_party(Path("hub"))[0].plan.sites


def test_only_a_fresh_signature_of_the_unrevoked_site_gets_it(address, monkeypatch):
    model = f"/{kept().name}/model"
    assert [get(address, site, model) for site in ("west", "east", "../other/west")] == [
        200,
        404,
        401,
    ]
    own, other = (node_auth.signed_headers(tls.read_key(Path(s, tls.NODE_KEY))) for s in SITES[1:])
    assert get_with(address, own | {tls.NODE_KEY_HEADER: other[tls.NODE_KEY_HEADER]}, model) == 401
    with monkeypatch.context() as patch:
        patch.setattr(node_auth, "now", lambda: datetime.now(UTC) - timedelta(hours=1))
        assert get(address, "west", model) == 401
    secagg("org revoke west-root west")
    secagg("accept hub west.bulletin.json")
    assert get(address, "west", model) == 401
    move_on_without_west("fourth.json")
    assert get(address, "west", model) == 401


def another_model():
    model, _ = read_model(kept() / MODEL)
    write_model(kept(), model_bytes({name: values + 1 for name, values in model.items()}))


def another_card():
    write_model(kept(), model_bytes(read_model(kept() / MODEL)[0], {"classes": ["swapped"]}))
    Path("west/state/session").unlink()  # as at a site that missed the whole run


def another_federation():
    (theirs,) = Path("../other/hub/state/endings").iterdir()
    shutil.copytree(theirs, folder := kept(), dirs_exist_ok=True, ignore=lambda *_: ["absent.json"])
    folder.rename(folder.with_name(theirs.name))


def another_run():
    kept().rename(kept().with_name(kept().name[:16] + "0" * 32))


def resigned(signer, **changes):
    ending = Ending.read(kept() / "ending.json")
    leave = Leave.unpack(Signed.unpack(ending.leave).body).replace(**changes)
    signed = leave.sign(open_party(Path(signer))[0].key).pack()
    Ending(opening=ending.opening, leave=signed).write(kept() / "ending.json")


def revoked_coordinator():
    certificate = Path("west", tls.PEER).read_bytes()
    secagg("org revoke north-root coordinator")
    secagg("accept west north.bulletin.json")
    Path("west", tls.PEER).write_bytes(certificate)


def cancelled_plan():
    digest = open_party(Path("west"))[0].plan_digest.hex()
    succession._Closed(plans={digest: "was cancelled by east"}).write(
        Path("west/closed-plans.json")
    )


@pytest.mark.parametrize(
    ("swap", "cause"),
    [
        (another_model, "other than the one that it signed"),
        (another_card, "other than the one that it signed"),
        (another_federation, "west has signed no such plan"),
        (another_run, "another run's"),
        (lambda: resigned("east"), "the Leave of coordinator is bad"),
        (lambda: resigned("hub", rounds=0), "ended the run at round 0, after 1"),
        (revoked_coordinator, "revoked"),
        (cancelled_plan, "was cancelled by east"),
    ],
)
def test_an_ending_that_does_not_verify_is_not_kept(address, caplog, swap, cause):
    swap()
    assert fetched(address) == []
    assert cause in caplog.text
