"""The coordinator with its organisation's certificate: on its own, and behind nginx."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from secagg import SecAggError
from secagg.cli import serving
from tests.commands import SITES, secagg
from tests.services.hosts import BIN, eventually

MANUAL = Path(__file__).parents[2] / "docs/deployment.md"
PEM = serialization.Encoding.PEM


def certify(file, name, issuer=None):
    """Write FILE.pem and FILE-key.pem: an authority's, unless there is an issuer."""
    key, start = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC) - timedelta(days=1)
    end = start + timedelta(days=9)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer, signers_name = issuer or (key, subject)
    certificate = (
        x509.CertificateBuilder(signers_name, subject, key.public_key(), 1, start, end)
        .add_extension(x509.BasicConstraints(not issuer, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(signer, hashes.SHA256())
    )
    Path(f"{file}.pem").write_bytes(certificate.public_bytes(PEM))
    Path(f"{file}-key.pem").write_bytes(
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return key, subject


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = certify("ca", "authority")
    certify("hub", "localhost", authority)
    certify("other", "other.example", authority)

    def start(line, until=""):
        log = Path(f"{len(list(Path().glob('*.log')))}.log")
        words = line.replace("secagg", str(BIN / "secagg"), 1).split()
        output = stack.enter_context(log.open("w"))
        process = stack.enter_context(subprocess.Popen(words, stdout=output, stderr=output))
        stack.callback(process.terminate)
        eventually(lambda: until in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process, log

    with ExitStack() as stack:
        yield start


def host(start, options):
    line = f"secagg host --dir north --name north --metrics 127.0.0.1:0 {options}"
    return *start(line, "listening"), Path("north/coordinator/invitation.txt").read_text().strip()


def test_sites_know_the_coordinator_by_its_name_and_its_authority(start, monkeypatch):
    monkeypatch.setattr(serving, "start_site", lambda *_: None)
    Path("both.pem").write_bytes(Path("ca.pem").read_bytes() + Path("ca-key.pem").read_bytes())
    port = free_port()
    own = f"--address localhost:{port} --listen 127.0.0.1:{port} --authority both.pem"
    process, _, invitation = host(start, f"{own} --certificate hub.pem --key hub-key.pem")
    secagg(f"join {invitation} --name east --dir east")
    assert "it lists east, north" in secagg("site check east/site")
    assert "PRIVATE" not in Path("east/site/coordinator.json").read_text()
    process.terminate()
    process.wait()
    assert host(start, "--certificate other.pem --key other-key.pem")[2] == invitation
    with pytest.raises(SecAggError, match="is not the coordinator's"):
        secagg("job list --dir east")


def nginx_line(manual, outer, inner):
    """Return the command that serves a manual's proxy here, with hub.pem, between these ports."""
    if not (nginx := shutil.which("nginx", path="/usr/sbin:/usr/bin")):
        pytest.skip("needs the system package nginx")
    here, server = Path.cwd(), re.search(r"```nginx\n(.*?)```", manual.read_text(), re.DOTALL)[1]
    server = re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{inner}", server)
    for theirs, ours in {
        "listen 443": f"listen 127.0.0.1:{outer}",
        "/etc/ssl/hub/fullchain": f"{here}/hub",
        "/etc/ssl/hub/key": f"{here}/hub-key",
    }.items():
        server = server.replace(theirs, ours)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = "".join(f"{kind}_temp_path {here}/{kind};" for kind in kinds)
    Path("nginx.conf").write_text(
        f"daemon off; master_process off; pid {here}/nginx.pid; events {{}}\n"
        f"http {{ access_log off; {scratch} {server} }}"
    )
    return f"{nginx} -e stderr -c {here}/nginx.conf"


@pytest.mark.long
def test_a_model_of_several_chunks_is_trained_through_nginx(start):
    outer, inner = free_port(), free_port()
    start(nginx_line(MANUAL, outer, inner))
    options = f"--address localhost:{outer} --listen 127.0.0.1:{inner} --authority ca.pem"
    _, log, invitation = host(start, options)
    for name in SITES:
        start(f"secagg join {invitation} --name {name} --dir {name}", "waiting for a job")
    settings = "--set attack.count=0 --set rounds=1 --set training.epochs=1 --set filter.rule=none"
    secagg(f"job propose local --dir east {settings} --set model.hidden=[1200,1200]")
    for name in SITES:
        secagg(f"job approve --dir {name}", answer="y\n")
    eventually(lambda: re.search("is done|try again", log.read_text()), 300)
    (results,) = Path("north/results").iterdir()
    assert json.loads((results / "summary.json").read_text())["status"] == "completed"
    model = (results / "model.safetensors").read_bytes()
    assert len(model) > 5 * 2**20
    assert next(Path("west/site/models").glob("*/model.safetensors")).read_bytes() == model
    assert "FAIL" not in secagg("site check west/site")
