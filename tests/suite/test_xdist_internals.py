"""Each private part of pytest-xdist and execnet that we use, so that a break is named."""

import inspect
import subprocess

import execnet
import pytest
from xdist import dsession, plugin, remote, workermanage
from xdist.scheduler import LoadScheduling

from harness.suite import xdist_internals


@pytest.mark.parametrize(
    ("owner", "part"),
    [
        (LoadScheduling, "def _send_tests(self, node"),
        (LoadScheduling.check_schedule, "self._send_tests("),
        (LoadScheduling.__init__, "self.node2pending"),
        (LoadScheduling.__init__, "self.node2collection"),
        (LoadScheduling.__init__, "self.pending"),
        (dsession.DSession, "self.nodemanager"),
        (dsession.DSession, "self.terminal"),
        (dsession.DSession, '"terminaldistreporter"'),
        (remote.WorkerInteractor, "self.torun = TestQueue("),
        (remote.WorkerInteractor, "self.nextitem_index"),
        (remote.TestQueue, "def lock(self"),
        (plugin, '"dsession"'),
        (workermanage.NodeManager, "self.group"),
        (workermanage.NodeManager, f'"{xdist_internals._XDIST_FOLDER}"'),
        (workermanage.WorkerController, f'"{xdist_internals._VANISHED}"'),
        (workermanage.WorkerController, "self.workeroutput"),
        (execnet.Group, "self._gateways"),
    ],
    ids=lambda value: getattr(value, "__qualname__", getattr(value, "__name__", value)),
)
def test_it_still_has(owner, part):
    assert part in inspect.getsource(owner)


def test_a_gateway_still_leads_to_its_process():
    group = execnet.Group()
    try:
        node = type("Node", (), {"gateway": group.makegateway("popen")})
        assert isinstance(xdist_internals.process_of(node), subprocess.Popen)
        xdist_internals.kill_if_busy(node)
        assert xdist_internals.exit_code(node, xdist_internals._VANISHED) == -9
    finally:
        group.terminate(1)
