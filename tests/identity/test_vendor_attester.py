import os
import sys
import time

import pytest

from secagg.errors import ConfigError
from secagg.identity import vendor_attester
from secagg.identity.vendor_attester import VendorAttester

BINDING = bytes(range(32))


def run(program, *arguments):
    return VendorAttester([sys.executable, "-c", program, *arguments]).attest(BINDING, b"")


def test_the_command_gets_the_nonce_and_no_shell():
    program = "import os, sys; print(os.environ['SECAGG_NONCE'], sys.argv[1])"
    assert run(program, "$SECAGG_NONCE") == f"{BINDING.hex()} $SECAGG_NONCE\n".encode()
    assert VendorAttester(["true"]).offer() == b""


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        ("print('token'); raise SystemExit(3)", "failed with status 3"),
        ("print()", "printed no token"),
        ("print('a' * 1_000_000)", "printed more than"),
    ],
    ids=["fails", "silent", "floods"],
)
def test_a_broken_command_is_reported_without_its_arguments(program, fault):
    with pytest.raises(ConfigError, match=fault) as error:
        run(program, "--api-key=hush")
    assert "hush" not in str(error.value)


def test_a_command_must_be_a_program_and_its_arguments(tmp_path):
    for command in ([], "attest --now"):
        with pytest.raises(ConfigError, match="must be a list"):
            VendorAttester(command)
    with pytest.raises(ConfigError, match="cannot be started: No such file"):
        VendorAttester([str(tmp_path / "absent")]).attest(BINDING, b"")


@pytest.mark.parametrize("output", ["", ">&-"], ids=["open", "closed"])
def test_a_slow_command_is_ended_with_its_children(output, monkeypatch, tmp_path):
    monkeypatch.setattr(vendor_attester, "COMMAND_SECONDS", 0.5)
    os.mkfifo(fifo := tmp_path / "fifo")
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        started = time.monotonic()
        script = f'exec 3>"$0" {output}; sleep 10 & wait'
        with pytest.raises(ConfigError, match="did not finish"):
            VendorAttester(["sh", "-c", script, str(fifo)]).attest(BINDING, b"")
        os.set_blocking(reader.fileno(), True)
        reader.read()  # returns once no process holds the other end
        assert time.monotonic() - started < 8
