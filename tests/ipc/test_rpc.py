"""An error that crosses a process boundary is raised again as what it was."""

import msgspec
import pytest

from minivllm.ipc import rpc
from minivllm.protocol.errors import ConfigError, EngineNotReadyError, RequestError, WorkerDiedError


class MissingError(RequestError):
    def __init__(self, name, kind):
        super().__init__(f"There is no {kind} {name}.", kind)


def sent(error):
    data = rpc.encode(rpc.Reply.of_error(1, error))
    return msgspec.msgpack.decode(data, type=rpc.Reply)


@pytest.mark.parametrize(
    "error",
    [
        RequestError("Too long.", "prompt"),
        MissingError("x", "model"),
        ConfigError("No such flag."),
        EngineNotReadyError("Asleep."),
        WorkerDiedError("Killed.", from_outside=True),
        OverflowError("Too large."),
        TimeoutError(),
    ],
)
def test_an_error_keeps_its_type_message_and_fields(error):
    with pytest.raises(type(error)) as caught:
        sent(error).unwrap()
    raised = caught.value
    assert (type(raised), str(raised), vars(raised)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize(
    ("error", "kind"),
    [(UnicodeError("x"), ValueError), (RecursionError("x"), RuntimeError), (OSError(), Exception)],
)
def test_another_error_becomes_its_nearest_known_base(error, kind):
    assert type(sent(error).error.rebuild()) is kind


def test_a_lone_surrogate_in_an_error_is_escaped():
    raised = sent(RequestError("No \ud800.", "\ud800")).error.rebuild()
    assert (str(raised), raised.param) == (r"No \ud800.", r"\ud800")
