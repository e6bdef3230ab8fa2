"""A child process and its channel. The tests of the core and the workers cover a killed parent."""

import asyncio
import contextlib
import os
import signal
from types import SimpleNamespace

import psutil
import pytest

from minivllm.ipc.channel import MAX_MESSAGES_PER_TURN, connect_child
from minivllm.ipc.pending import PendingCalls, new_call_id
from minivllm.ipc.restarts import RestartBudget
from minivllm.ipc.rpc import Call, Reply
from minivllm.protocol.errors import EngineDeadError

PAYLOAD = b"secret" * 100_000  # more than a pipe holds


@pytest.fixture
def echo():
    with contextlib.ExitStack() as cleanup:
        child, (channel,) = connect_child(cleanup, "tests.ipc.echo", PAYLOAD, Reply)
        assert channel.receive().unwrap() == PAYLOAD
        yield SimpleNamespace(child=child, channel=channel, folder=child.process.args[-1])


def test_a_connected_child_shows_no_payload_and_keeps_no_folder(echo):
    assert "secret" not in " ".join(psutil.Process(echo.child.process.pid).cmdline())
    assert "minivllm-" in echo.folder
    assert not os.path.exists(echo.folder)


def test_a_child_ignores_stop_signals_and_its_exit_is_noticed(echo):
    for number in (signal.SIGINT, signal.SIGTERM):
        echo.child.kill(number)
    echo.channel.send(Call("echo", [1]))
    assert echo.channel.receive().unwrap() == [1]

    echo.child.kill()

    echo.channel.wait(echo.child.exit_fd)
    what, from_outside = echo.child.wait()
    assert (what.startswith("was killed by signal 9"), from_outside) == (True, True)


def test_sends_to_a_stopped_child_do_not_block_and_each_call_gets_its_reply(echo):
    async def main():
        pending, count = PendingCalls(), 10 * MAX_MESSAGES_PER_TURN
        echo.channel.listen(asyncio.get_running_loop(), pending.resolve, pytest.fail)
        echo.child.kill(signal.SIGSTOP)
        calls = [Call("echo", [n, bytes(50_000)], call_id=new_call_id()) for n in range(count)]
        for call in calls:
            echo.channel.send(call)
        cancelled, *futures = map(pending.add, calls)
        cancelled.cancel()
        echo.child.kill(signal.SIGCONT)
        assert [(await future).unwrap()[0] for future in futures] == list(range(1, count))
        assert not pending
        echo.channel.stop_listening()

    asyncio.run(asyncio.wait_for(main(), 60))


def test_restarts_count_until_they_are_refunded_or_expire(monkeypatch):
    budget = RestartBudget(2)
    assert budget.spend("It died.") == "It died. Restart 1 of at most 2."
    budget.spend("It died.")
    budget.expire()
    with pytest.raises(EngineDeadError, match=r"It died\. .*2 times.*--max-core-restarts"):
        budget.spend("It died.")
    budget.refund(1)
    assert "Restart 2" in budget.spend("It died.")
    monkeypatch.setattr("minivllm.ipc.restarts.HEALTHY_SECONDS", 0)
    budget.expire()
    assert "Restart 1" in budget.spend("It died.")
