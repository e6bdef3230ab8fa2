import socket
import sys

import pytest

from benchmarks.servers import wait_for
from tests.executor.hosts import make_hosts


def test_hosts_reach_each_other_and_have_no_route_out():
    with make_hosts(3) as (_, second, third):
        with second.entered():
            listener = socket.create_server((second.address, 0))
        with listener, third.entered(), socket.create_connection(listener.getsockname(), 30):
            connection, (peer, _) = listener.accept()
            connection.close()
        assert peer == third.address
        if not third.is_isolated:
            pytest.skip("network namespaces need root and iproute2")
        routes = third.run(["ip", "route"]).stdout.splitlines()
        assert [route.split()[0] for route in routes] == ["10.0.0.0/24"]


def test_nothing_outlives_its_host():
    orphan = "import subprocess as s; s.Popen(['sleep', '600'], stdout=s.DEVNULL, stderr=s.DEVNULL)"
    with make_hosts(1) as (host,):
        host.run([sys.executable, "-c", orphan])
        wait_for(host.processes)
    assert not host.processes()
