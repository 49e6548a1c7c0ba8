"""A real Ray cluster of several nodes, which only ever runs where there is no network."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil

ROOT = Path(__file__).parents[2]

ISOLATION_MARK = "ISOLATED_FOR_RAY"
# With processes of its own too, the namespace takes all of Ray with it, however it ends.
_UNSHARE = ("--net", "--pid", "--mount-proc", "--kill-child")
# The shell stays, to reap orphans.
_ENTER = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit $?'
# Ray's defaults take a quarter of a minute to call a node dead.
_QUICK_VERDICT = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_failure_threshold": 3,
}


class NoNamespace(Exception):
    pass


def isolated(*command):
    """The command line that runs `command` with only a loopback interface."""
    variables = (
        f"{ISOLATION_MARK}=1",
        f"PYTHONPATH={ROOT}",
        "RAY_USAGE_STATS_ENABLED=0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",
    )
    problem = "there is no unshare"
    for as_user in ((), ("--map-root-user",)) if shutil.which("unshare") else ():
        enter = ["unshare", *as_user, *_UNSHARE, "sh", "-c", _ENTER, "sh"]
        trial = subprocess.run([*enter, "true"], capture_output=True, text=True)
        if trial.returncode == 0:
            return [*enter, "env", "-u", "RAY_ADDRESS", *variables, *map(str, command)]
        problem = trial.stderr.strip()
    raise NoNamespace(f"This is run only in a namespace, which needs unshare and ip: {problem}")


def is_isolated():
    return ISOLATION_MARK in os.environ and set(psutil.net_if_addrs()) == {"lo"}


class Nodes:
    def __init__(self, cluster):
        self.address = cluster.address
        self._cluster = cluster

    def add(self, **options):
        return self._cluster.add_node(node_ip_address="127.0.0.1", **options)

    def kill(self, node):
        """SIGKILL Ray's own processes there, which its workers don't survive."""
        if node in self._cluster.worker_nodes:
            self._cluster.remove_node(node, allow_graceful=False)


@contextmanager
def ray_cluster(*, nodes, cpus):
    """A head that runs no workers, and `nodes` others."""
    if not is_isolated():
        raise NoNamespace("Ray must not start outside the namespace")
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Not pytest's folder, which is too deep for the path of a unix socket.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as path:
        # It is never put back: rewriting the environment can crash gRPC's threads as they read it.
        os.environ["RAY_TMPDIR"] = path
        cluster = Cluster(enable_token_auth=False, shutdown_at_exit=False)
        try:
            # That server asks the clouds' metadata addresses where it is, even with reporting off.
            with patch.object(Node, "start_api_server"):
                cluster.add_node(
                    node_ip_address="127.0.0.1",
                    num_cpus=0,
                    include_dashboard=False,
                    include_log_monitor=False,
                    no_monitor=True,
                    _system_config=_QUICK_VERDICT,
                )
            running = Nodes(cluster)
            for _ in range(nodes):
                running.add(num_cpus=cpus)
            yield running
        finally:
            for node in [*cluster.worker_nodes, *filter(None, [cluster.head_node])]:
                cluster.remove_node(node, allow_graceful=False)
            cluster.shutdown()
