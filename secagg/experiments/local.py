"""The `local` engine: a SuperLink and a SuperNode for each site, on loopback, with TLS."""

import ipaddress
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from secagg.deploy import flower_runtime
from secagg.deploy.process import LOOPBACK, Launch
from secagg.errors import SecAggError
from secagg.experiments.apps import Apps
from secagg.experiments.environment import LOG
from secagg.federation import tls
from secagg.federation.disk_store import write_private
from secagg.federation.folder import party_folder

_START_SECONDS = 600

_Processes = Mapping[str, "subprocess.Popen[bytes]"]


def serve(apps: Apps) -> None:
    """The keys made here admit a node to this SuperLink. Sites prove who they are separately."""
    config, link = apps.job.config, apps.scratch / "superlink"
    names = list(config.plan().sites)
    link_port, *node_ports = _free_ports(1 + len(names))
    address = f"{LOOPBACK}:{link_port}"
    certificate = tls.own_certificate(
        link, "superlink", x509.IPAddress(ipaddress.ip_address(LOOPBACK))
    )
    trusted = str(link / tls.CERTIFICATE)
    node_keys = [ec.generate_private_key(ec.SECP384R1()) for _ in names]
    with ExitStack() as stack:
        arguments = ["--enable-supernode-auth", "--ssl-keyfile", str(link / tls.KEY)]
        arguments += ["--ssl-certfile", trusted, "--ssl-ca-certfile", trusted]
        superlink = Launch(arguments=arguments, port=link_port, secret=_secret(link))
        processes = {"the SuperLink": _start(stack, superlink)}
        wait = partial(_wait_until, processes, apps.job.out / LOG)
        wait(partial(_is_listening, link_port))
        flower_runtime.start_run(address, certificate, [key.public_key() for key in node_keys])
        for index, (name, key, port) in enumerate(zip(names, node_keys, node_ports, strict=True)):
            key_file = apps.scratch / name / "node-key"
            write_private(
                key_file, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
            )
            arguments = ["--superlink", address, "--root-certificates", trusted]
            arguments += ["--auth-supernode-private-key", str(key_file)]
            arguments += ["--node-config", f"partition-id={index}"]
            site = Launch(
                arguments=arguments,
                port=port,
                secret=_secret(key_file.parent),
                site_folder=party_folder(apps.job.federation, name),
                config=config,
            )
            processes[name] = _start(stack, site)
        once_connected = ServerApp()

        @once_connected.main()
        def main(grid: Grid, context: Context) -> None:
            wait(lambda: len(list(grid.get_node_ids())) == len(names))
            apps.server(grid, context)

        flower_runtime.execute_server_app(once_connected, address, certificate, superlink.secret)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def _secret(folder: Path) -> Path:
    write_private(folder / "executor-secret", secrets.token_bytes(32))
    return folder / "executor-secret"


def _start(stack: ExitStack, launch: Launch) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-m", "secagg.deploy.process", launch.model_dump_json()]
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
    stack.callback(process.kill)
    return process


def _is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection((LOOPBACK, port), timeout=1):
        return True
    return False


def _wait_until(processes: _Processes, log: Path, ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not ready():
        if dead := [name for name, process in processes.items() if process.poll() is not None]:
            raise SecAggError(f"{dead[0]} did not start: see {log}")
        if time.monotonic() > deadline:
            raise SecAggError(f"the federation did not start within {_START_SECONDS} s: see {log}")
        time.sleep(0.1)
