"""These files are run twice: here, and by test_namespace.py where Ray may start."""

from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.cluster import is_isolated, ray_cluster
from tests.support.cluster_script import Gate

collect_ignore_glob = ["test_namespace.py"] if is_isolated() else ["test_ray_*.py"]


@pytest.fixture(scope="session")
def nodes():
    with ray_cluster(nodes=2, cpus=1) as running:
        yield running


@pytest.fixture(scope="session")
def on_ray(nodes):
    """Makes the config's `cluster.ray`."""
    # A worker is slow to start beside the other slow tests.
    usual = {"address": nodes.address, "workers": 1, "numCpus": 0.25, "connectTimeoutSeconds": 180}
    return lambda **settings: usual | settings


@pytest.fixture(scope="module", params=["ray" if is_isolated() else "local"])
def placement(request):
    return request.getfixturevalue("on_ray")(workers=2) if request.param == "ray" else None


@pytest.fixture
def add_node(nodes):
    """Adds a node for one test. Only workers that ask for the resource `extra` go there."""
    added = []

    def add(**options):
        added.append(nodes.add(num_cpus=0, resources={"extra": 1}, **options))
        return SimpleNamespace(kill=partial(nodes.kill, added[-1]))

    yield add
    for node in added:
        nodes.kill(node)


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")
