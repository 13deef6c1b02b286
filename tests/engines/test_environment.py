"""The environment in which an engine starts its own Ray."""

import subprocess
import sys

from secagg.engines.environment import quiet_environment

LIMIT = "RAY_max_direct_call_object_size"
COPIES_IN_THE_STORE = """
import ray
ray.init("local", num_cpus=1, include_dashboard=False)
for size in (200_000, 2_000_000):
    ray.wait([reply := ray.remote(lambda size: bytes(size)).remote(size)])
    print(len(ray.experimental.get_object_locations([reply])[reply]["node_ids"]))
"""


def test_a_jurors_shares_bypass_rays_object_store_and_a_model_does_not(tmp_path, monkeypatch):
    monkeypatch.delenv(LIMIT, raising=False)
    command = [sys.executable, "-c", COPIES_IN_THE_STORE]
    shown = subprocess.check_output(command, env=quiet_environment(tmp_path), timeout=240)
    assert shown.split() == [b"0", b"1"]


def test_a_cluster_and_a_user_keep_their_own_limits(tmp_path, monkeypatch):
    monkeypatch.delenv(LIMIT, raising=False)
    assert LIMIT not in quiet_environment(tmp_path, "head:6379")
    monkeypatch.setenv(LIMIT, "5000")
    assert quiet_environment(tmp_path)[LIMIT] == "5000"
