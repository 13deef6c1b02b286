"""Joining and jobs over a real board, with an honest coordinator and with one that swaps things."""

import re
import shutil
import socket
import threading
import time
from pathlib import Path

import httpx
import pytest
import uvicorn
from typer.testing import CliRunner

from secagg import SecAggError
from secagg.cli import main, serving
from secagg.enrolment import succession
from secagg.enrolment.bulletin_folder import BulletinFolder
from secagg.enrolment.home import Home
from secagg.enrolment.invitation import LINK, Link
from secagg.enrolment.jobs import jobs_in
from secagg.enrolment.organisation import open_organisation
from secagg.services.board import contents, hosting, routes
from secagg.services.board.client import RemoteBoard
from secagg.services.board.following import sync
from secagg.services.board.hosting import HostedBoard, JobRecords, serving_context
from secagg.storage.party_folder import ByName, open_party, read_policy
from tests.commands import secagg
from tests.services.hosts import eventually

ORGANISATIONS = ("north", "east", "west")
HUB = Path("north/coordinator")
PROPOSE = "job propose local --set attack.count=0"


@pytest.fixture
def invitation(tmp_path, monkeypatch):
    """North hosts the board. No site is started, and no job is run."""
    monkeypatch.chdir(tmp_path)
    for service in ("start_coordinator", "start_site", "start_relay", "serve_referee"):
        monkeypatch.setattr(serving, service, lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        secagg(f"host --dir north --name north --address 127.0.0.1:{listener.getsockname()[1]}")
        board = {}

        async def app(scope, receive, send):  # made late, so that a test can lower its limits
            await board.setdefault("routes", routes.BoardRoutes(tmp_path / HUB)).app(
                scope, receive, send
            )

        config = uvicorn.Config(app, interface="asgi3", lifespan="off", ws="none", log_config=None)
        config.load()
        config.ssl = serving_context(HUB)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        eventually(lambda: server.started)
        yield (HUB / "invitation.txt").read_text().strip()
        server.should_exit = server.force_exit = True
        thread.join()


@pytest.fixture
def joined(invitation):
    for name in ORGANISATIONS:
        secagg(f"join {invitation} --name {name} --dir {name}")
    return invitation


def refused(line, cause):
    signed = {path: path.read_bytes() for path in Path().glob("*/root/plans/*")}
    with pytest.raises(SecAggError, match=cause):
        secagg(line)
    assert {path: path.read_bytes() for path in Path().glob("*/root/plans/*")} == signed


def code_at(name, job=""):
    return re.search(r"code of this plan is (\S+)", secagg(f"job show {job} --dir {name}"))[1]


def approve_everywhere(job=""):
    code = code_at("north", job)
    for name in ORGANISATIONS:
        secagg(f"job approve --code {code} --dir {name}")


def jobs():
    return jobs_in(BulletinFolder(HUB).all())


def put_on_the_board(root):
    """As a hostile coordinator can, over whatever is there."""
    with open_organisation(Path(root)) as organisation:
        BulletinFolder(HUB).remove(organisation.name)
        BulletinFolder(HUB).keep(organisation.bulletin)


def impostor(name):
    Home(Path(f"false-{name}")).enrol("site", name)
    return f"false-{name}/root"


def remote(name):
    return RemoteBoard(Path(name, "site"), Link.find(Path(name, "site")))


def test_a_job_waits_for_every_approval_and_then_for_its_turn(joined):
    assert "awaiting approval from east, north, west" in secagg(f"{PROPOSE} --dir east")
    shown = secagg("job approve --dir west", answer="n\n", status=1)
    for words in ("A sum holds at least 3", "east is new to you", "ok   site's data", "same code?"):
        assert words in shown
    assert jobs()[0].awaited == ["east", "north", "west"]
    assert "awaiting approval from east, north\n" in secagg("job approve --dir west", answer="y\n")
    for name in ("north", "east"):
        secagg(f"job approve --dir {name}", answer="y\n")
    assert "local, from east: queued" in secagg("job list --dir west")
    succession.take(Path("west/site"), jobs()[0].text)
    assert open_party(Path("west/site"))[0].plan == jobs()[0].plan


def test_a_relay_joins_and_is_in_the_jobs_that_can_use_it(joined):
    secagg(f"join {joined} --name carrier --dir carrier --serve-relay 127.0.0.1:0")
    refused("join --dir carrier", "this folder runs the relay: add --serve-relay")
    refused("join --dir carrier --serve-relay 127.0.0.1:0 --weight 3", "are for a site")
    refused("join --dir carrier --serve-relay 9093", "--serve-relay")
    assert "with the relays carrier-relay" in secagg(f"{PROPOSE} --dir north")
    approve_everywhere()
    secagg(f"job approve --code {code_at('carrier')} --dir carrier")
    succession.take(Path("carrier/relay"), jobs()[0].text)
    assert sorted(ByName.find(Path("carrier/relay/nodes.json"))) == sorted(ORGANISATIONS)
    for way in ("--without carrier-relay", "--set relays=0", "--set aggregation.scheme=mk-ckks"):
        assert "carrier" not in secagg(f"{PROPOSE} --dir north {way}")


def test_only_a_root_that_was_confirmed_before_needs_no_code(joined):
    secagg(f"{PROPOSE} --dir north")
    refused("job approve --yes --dir east", "yet to confirm the root of north, west")
    approve_everywhere()
    secagg(f"{PROPOSE} --dir west --set rounds=2")
    assert "new to you" not in secagg("job approve --yes --dir east")
    secagg(f"join {joined} --name south --dir south")
    secagg(f"{PROPOSE} --dir west --set rounds=3")
    refused("job approve --yes --dir east", "yet to confirm the root of south")


def test_a_code_counts_however_it_is_typed_but_only_whole(joined):
    secagg(f"{PROPOSE} --dir north")
    code = code_at("north")
    refused(f"job approve --code {code[:-5]} --dir east", "not the code of job")
    secagg(f"job approve --code {code.upper().replace('-', '')} --dir east")


def test_an_organisation_whose_bulletin_was_swapped_shows_no_code(joined):
    put_on_the_board(impostor("west"))
    secagg(f"{PROPOSE} --dir east")
    put_on_the_board("west/root")  # so that west finds nothing amiss on the board
    for command in ("show", "approve"):
        refused(f"job {command} --dir west", "a root that is not yours")
    refused("job approve --yes --dir east", "yet to confirm the root of north, west")


def test_an_organisation_notices_another_root_under_its_name(joined):
    put_on_the_board(impostor("west"))
    refused("job list --dir west", "another root has joined as west")
    assert BulletinFolder(Path("west/site")).get("west").key != BulletinFolder(HUB).get("west").key


def test_a_swapped_plan_has_another_code(joined):
    secagg(f"{PROPOSE} --dir east")
    true_code, plan = code_at("east"), jobs()[0].plan
    with open_organisation(Path(false_east := impostor("east"))) as organisation:
        roots = plan.roots | {"east": organisation.bulletin.fingerprint}
        organisation.propose(plan.replace(roots=roots), "local")
    put_on_the_board(false_east)
    assert code_at("west") != true_code
    refused(f"job approve --code {true_code} --dir west", "shown you and the others different")


def test_a_swapped_root_in_a_later_job_is_named(joined):
    secagg(f"{PROPOSE} --dir north")
    approve_everywhere()
    put_on_the_board(impostor("west"))
    secagg(f"{PROPOSE} --dir east --set rounds=2")
    assert "west has CHANGED its root" in secagg("job approve --dir east", answer="n\n", status=1)
    refused("job approve --yes --dir east", "yet to confirm the root of west")
    (second,) = (job for job in jobs() if job.proposer == "east")
    secagg(f"job show {second.id} --out plan.json --dir east")
    assert "west has CHANGED" in secagg("plan sign east/root plan.json", answer="n\n", status=1)


def test_a_plan_that_was_edited_on_the_way_does_not_verify(joined, monkeypatch):
    secagg(f"{PROPOSE} --dir east")
    true = BulletinFolder(HUB).get("east")
    edited = true.model_copy(
        update={
            "proposals": [
                true.proposals[0].model_copy(update={"plan": true.proposals[0].plan + b" "})
            ]
        }
    )
    with open_organisation(Path("north/root")) as north:
        edited.write_signed(north.root, Path("edited.json"))
    edited._signed_text = Path("edited.json").read_bytes()
    monkeypatch.setattr(HostedBoard, "fetch", lambda *_: edited)
    refused("job approve --dir west", "was changed after it was signed")
    monkeypatch.setattr(HostedBoard, "fetch", lambda *_: BulletinFolder(HUB).get("north"))
    refused("job approve --dir west", "sent north's bulletin as east's")


def test_a_second_plan_cannot_borrow_the_id_of_one_that_was_signed(joined):
    secagg(f"{PROPOSE} --dir north")
    approve_everywhere()
    with open_organisation(Path("west/root")) as west:
        west.propose(jobs()[0].plan.replace(trust_weights=True), "twin")
    sync(Path("west/site"))
    refused("job approve --yes --dir east", "already the id of another plan")


def test_a_job_that_the_sites_policy_forbids_is_not_approved(joined):
    secagg(f"{PROPOSE} --dir north")
    Path("east/site/policy.toml").write_text('schemes = ["ckks"]')
    refused(f"job approve --code {code_at('north')} --dir east", "does not allow the scheme")


def test_a_site_approves_histograms_only_by_its_policy_and_trees_only_with_its_weight(joined):
    secagg("job propose tabular --stats --dir north")
    approve = f"job approve --code {code_at('north')} --dir east"
    assert "tabular-stats" in secagg("job list --dir east")
    refused(approve, "share_histograms = true")
    Path("east/site/policy.toml").write_text("share_histograms = true")
    assert "HISTOGRAMS" in secagg(approve)

    secagg("job cancel --dir north")
    secagg("join --dir east --weight 9")
    secagg("job propose tabular --set model.kind=trees --dir east")
    refused(f"job approve --code {code_at('north')} --dir east", "at least that, not 9")


def test_an_older_bulletin_does_not_undo_a_cancellation(joined):
    secagg(f"{PROPOSE} --dir north")
    approve_everywhere()
    job, before = jobs()[0], BulletinFolder(HUB).get("west")
    secagg("job cancel --dir west")
    assert "cancelled by west" in secagg("job list --dir east")
    for bulletins in (BulletinFolder(HUB), BulletinFolder(Path("east/site"))):
        bulletins.remove("west")
        bulletins.keep(before)
    with pytest.raises(SecAggError, match="was cancelled by west"):
        succession.take(Path("east/site"), job.text)
    refused(f"job approve {job.id} --dir west", "cancelled by west")


def test_sites_come_and_go(joined):
    secagg(f"join {secagg('invite --dir north')} --name south --dir south --weight 70")
    assert "sites east, north, south\n" in secagg(f"{PROPOSE} --dir east --without west")
    assert "sites east, south, west\n" in secagg(f"{PROPOSE} --dir east --without north")
    assert {job.plan.sites["south"].weight for job in jobs()} == {70}
    refused("job approve --dir south", "any of the jobs")
    secagg("remove west --dir north")
    assert "sites east, north, south\n" in secagg(f"{PROPOSE} --dir south")
    refused("job list --dir west", "or it was removed")
    refused(f"join {joined} --name again --dir again", "its invitation has run out")


def test_an_organisation_is_not_removed_from_under_its_job(joined):
    secagg(f"{PROPOSE} --dir east")
    JobRecords.note(HUB, jobs()[0].key, contents.Progress(state="running", note="\x1b[2J"))
    refused("remove west --dir north", "cancel that first")
    assert "running: ?[2J" in secagg("job list --dir west")


def test_a_referee_is_only_in_the_jobs_that_use_it(joined):
    secagg(f"join {joined} --name court --dir court --referee 127.0.0.1:9460")
    assert "court" not in secagg(f"{PROPOSE} --dir east")
    assert "from court, east" in secagg(f"{PROPOSE} --dir east --set aggregation.referee=true")
    secagg("job approve --dir court", answer="y\n")
    refused("join --dir court", "add --referee")


def test_a_root_can_stay_offline(joined):
    secagg("org init vault --name south")
    join = f"join {joined} --org south.bulletin.json --dir south"
    assert "have south's root enrol it" in secagg(join)
    secagg("org enrol vault south/south.request.json")
    assert "south has joined" in secagg(join)
    secagg(f"{PROPOSE} --dir north")
    approve_everywhere()
    refused("job approve --dir south", "job show --out")
    secagg("job show --out plan.json --dir south")
    assert code_at("north") in secagg("plan sign vault plan.json --yes")
    secagg("accept south/site south.bulletin.json")
    assert "queued" in secagg("job list --dir south")
    assert secagg("join --dir south") == ""
    assert not Path("south/root").exists()


def test_a_revocation_and_a_renewal_need_no_carrying(joined, monkeypatch):
    secagg(f"{PROPOSE} --dir north")
    approve_everywhere()
    for folder in (HUB, Path("east/site")):
        sync(folder)
        succession.take(folder, jobs()[0].text)
    secagg("org revoke west/root west")
    sync(Path("west/site"))
    sync(HUB)
    assert sorted(ByName.find(HUB / "nodes.json")) == ["east", "north"]
    token, later = open_party(Path("east/site"))[0].token, time.time() + 16 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    sync(Path("east/site"))
    assert open_party(Path("east/site"))[0].token != token
    assert BulletinFolder(HUB).get("east").revocation_list.expires > later + 29 * 86_400


def test_a_restored_root_goes_on_from_its_last_bulletin_and_keeps_a_revocation(joined):
    shutil.copytree("west", "backup")
    for _ in range(3):
        secagg(f"{PROPOSE} --dir west")
    shutil.rmtree("west")
    shutil.move("backup", "west")
    secagg("org revoke west/root west")
    for _ in range(2):
        sync(Path("west/site"))
    posted = BulletinFolder(HUB).get("west")
    assert (len(posted.proposals), posted.members, len(posted.revocation_list.keys)) == (3, {}, 1)


def test_joining_again_changes_only_what_is_given(joined):
    keys = {path: path.read_bytes() for path in Path().rglob("*key.*")}
    Path("own.csv").touch()
    secagg(f"join {joined} --name east --dir east --data own.csv")
    secagg("join --dir east --weight 9")
    assert secagg("host --dir north") == ""
    assert {path: path.read_bytes() for path in Path().rglob("*key.*")} == keys
    assert read_policy(Path("east/site")).data == str(Path("own.csv").absolute())
    assert "east has joined" in secagg("job list --dir east")
    assert BulletinFolder(HUB).get("east").members["east"].weight == 9


def test_an_invitation_works_as_a_mail_program_breaks_it(invitation):
    broken = f" {invitation[:30].upper()}\r\n  {invitation[30:]}\n"
    result = CliRunner().invoke(main.app, ["join", broken, "--name=east", "--dir=east"])
    assert "east has joined" in result.output


def test_an_invitation_opens_only_the_server_that_it_pins(invitation):
    wrong = invitation[:7] + ("b" if invitation[7] == "a" else "a") + invitation[8:]
    refused(f"join {wrong} --name east --dir east", "not the one that this invitation is for")
    assert not Path("east").exists()


def test_only_a_current_invitation_admits_a_newcomer(invitation, monkeypatch):
    wrong = invitation[:60] + ("b" if invitation[60] == "a" else "a") + invitation[61:]
    refused(f"join {wrong} --name east --dir east", "does not know this organisation")
    assert not Path("east/site", LINK).exists()
    secagg(f"join {invitation} --name east --dir east")
    later = time.time() + 8 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    refused(f"join {invitation} --name west --dir west", "its invitation has run out")
    assert "east has joined" in secagg("job list --dir east")


def test_a_name_belongs_to_the_first_root_that_takes_it(joined):
    refused(f"join {joined} --name east --dir other", "another root has joined as east")


def test_a_pass_needs_the_key_and_opens_only_its_own_board(joined):
    secagg("remove west --dir north")  # which leaves no invitation
    link = Link.find(Path("east/site"))
    shown = contents.Pass.model_validate_json(remote("east")._client.headers[contents.PASS_HEADER])
    board = HostedBoard(HUB)
    assert board.knows(shown)
    assert not board.knows(shown.model_copy(update={"organisation": "north"}))
    assert not board.knows(shown.model_copy(update={"member": "east"}))
    elsewhere = RemoteBoard(Path("east/site"), link.model_copy(update={"address": "other:1"}))
    header = elsewhere._client.headers[contents.PASS_HEADER]
    assert not board.knows(contents.Pass.model_validate_json(header))


def test_a_member_cannot_bring_in_another_organisation(joined):
    secagg("remove west --dir north")  # which leaves no invitation
    with open_organisation(Path(impostor("friend"))) as friend:
        bulletin = friend.bulletin
    with pytest.raises(SecAggError, match="only its own bulletin"):
        remote("east").post(bulletin)


def test_what_is_posted_and_what_comes_back_is_bounded(joined, monkeypatch):
    monkeypatch.setattr(hosting, "MAX_ORGANISATIONS", 3)
    refused(f"join {joined} --name south --dir south", "at most 3 organisations")
    east, own = remote("east"), BulletinFolder(HUB).get("east")
    monkeypatch.setattr(routes, "MAX_BULLETIN_BYTES", len(own.signed_text) - 1)
    with pytest.raises(SecAggError, match="too large"):
        east.post(own)
    monkeypatch.setattr("secagg.services.board.client.MAX_BULLETIN_BYTES", 100)
    with pytest.raises(SecAggError, match="too long"):
        east.fetch("west")


def test_strangers_and_a_busy_member_use_up_only_their_own_requests(invitation, monkeypatch):
    monkeypatch.setattr(routes, "STRANGERS_REQUESTS", 5)
    monkeypatch.setattr(routes, "POSTS", 2)
    monkeypatch.setattr("secagg.services.board.client._PAUSES", [0])
    for name in ("east", "west"):
        secagg(f"join {invitation} --name {name} --dir {name}")
    link = Link.find(Path("east/site"))
    with httpx.Client(base_url=f"https://{link.address}", verify=link.anchor.context()) as client:
        answers = [client.get(contents.BOARD_ROUTE).status_code for _ in range(4)]
    assert answers == [401, 401, 401, 429]
    with pytest.raises(SecAggError, match="too many requests"):
        for _ in range(3):
            remote("east").post(BulletinFolder(HUB).get("east"))
    remote("west").post(BulletinFolder(HUB).get("west"))


def test_only_jobs_that_are_over_make_room_for_more(joined, monkeypatch):
    monkeypatch.setattr("secagg.enrolment.organisation.MAX_PLANS", 2)
    for rounds in (1, 2):
        secagg(f"{PROPOSE} --dir east --set rounds={rounds}")
        secagg("job approve --dir west", answer="y\n")
    first, second = sorted(jobs(), key=lambda job: job.plan.experiment["rounds"])
    refused(f"{PROPOSE} --dir east", "wait, or cancel one")
    secagg(f"{PROPOSE} --dir north")
    with pytest.raises(SecAggError, match="wait, or cancel one"):
        secagg("job approve --dir west", answer="y\n")
    secagg(f"job cancel {second.id} --dir north")
    secagg("job approve --dir west", answer="y\n")
    assert BulletinFolder(HUB).get("west").signed(first.text)


def test_a_job_is_cancelled_at_home_whatever_the_coordinator_does(joined):
    secagg(f"{PROPOSE} --dir north")
    approve_everywhere()
    job, site = jobs()[0], Path("west/site")
    succession.take(site, job.text)
    secagg("remove west --dir north")
    refused("job cancel --dir west", "give the plan's id")
    refused(f"job cancel {job.plan.federation} --dir west", "that holds on this machine")
    assert "that plan was cancelled by west" in secagg("status west/site")


def test_cancelling_an_approval_takes_back_the_word_for_its_roots(joined):
    secagg(f"{PROPOSE} --dir north")
    approve_everywhere()
    secagg("job cancel --dir east")
    secagg(f"{PROPOSE} --dir north")
    refused("job approve --yes --dir east", "yet to confirm the root of north, west")


def test_a_removal_holds_against_a_post_that_had_begun(joined):
    shown = contents.Pass.model_validate_json(remote("west")._client.headers[contents.PASS_HEADER])
    bulletin = BulletinFolder(HUB).get("west")
    secagg("remove west --dir north")
    with pytest.raises(SecAggError, match="without an invitation"):
        HostedBoard(HUB).post(bulletin, shown)


def test_an_invitation_admits_only_so_many(invitation):
    stored = HUB / "invitations.json"
    stored.write_text(stored.read_text().replace('"places": 32', '"places": 1'))
    secagg(f"join {HUB}/invitation.txt --name east --dir east")
    refused(f"join {invitation} --name west --dir west", "its invitation has run out")


def test_leaving_out_an_organisation_leaves_out_nobody_whose_name_it_took(joined):
    secagg(f"join {joined} --name thief --dir thief")
    secagg("site init spare --name east --org thief/root/bulletin.json")
    secagg("coordinator init spare-hub --org thief/root/bulletin.json")
    for name in ("east", "coordinator"):
        secagg(f"org enrol thief/root {name}.request.json")
    sync(Path("thief/site"))
    refused(f"{PROPOSE} --dir west", "have enrolled")
    assert "sites east, north, west\n" in secagg(f"{PROPOSE} --dir west --without thief")


@pytest.mark.parametrize("renewals", [1, 3])
def test_a_restore_does_not_undo_a_revocation(joined, renewals):
    shutil.copytree("west", "backup")
    secagg("org revoke west/root west")
    sync(Path("west/site"))
    shutil.rmtree("west")
    shutil.move("backup", "west")
    for _ in range(renewals):
        secagg("org renew west/root")
    with open_organisation(Path("west/root")) as west:
        forgetful = west.bulletin
    if renewals > 1:
        with pytest.raises(SecAggError, match="forgets a key"):
            HostedBoard(HUB).post(forgetful)
    sync(Path("west/site"))
    posted = BulletinFolder(HUB).get("west")
    assert posted.version > forgetful.version
    assert (posted.members, len(posted.revocation_list.keys)) == ({}, 1)


def test_mistakes_are_named(joined):
    for line, cause in [
        ("join secagg-abc@hub:1 --name x --dir x", "not a whole invitation"),
        ("join --name x --dir x", "give the invitation"),
        (f"join {joined} --dir x", "--name"),
        (f"join {joined} --name X --dir x", "is not a name"),
        (f"join {joined} --name other --dir east", "is the key of 'east'"),
        (f"join {joined.rpartition(':')[0]}:1 --name x --dir x", "cannot reach"),
        (f"join {joined} --name x --dir x --referee x:1 --weight 3", "are for a site"),
        ("host --name x --dir x", "--address"),
        ("host --name x --dir x --address hub", "expected HOST:PORT"),
        ("host --dir north --certificate nothing.pem", "cannot serve with"),
        ("host --dir north --authority north/root/bulletin.json", "holds no certificate"),
        ("invite --dir east", "hosts no federation"),
        ("remove north --dir north", "runs the coordinator"),
        ("remove nobody --dir north", "only as east, north, west"),
        ("job list", "has joined no federation"),
        ("job approve --dir east", "no job awaits east"),
        ("job cancel typo --dir east", "no job is called 'typo'"),
        (f"{PROPOSE} --dir east --without wets", "nobody has joined as 'wets'"),
        (f"{PROPOSE} --dir east --without west", "at least 3"),
    ]:
        refused(line, cause)
