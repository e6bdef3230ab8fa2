"""A child for the tests: it sends back each call's arguments, after its own payload."""

from minivllm.ipc.channel import accept_parent
from minivllm.ipc.rpc import Call, Reply


def main(payload, lifeline):
    (channel,) = accept_parent(lifeline, Call)
    channel.send(Reply.of_result(0, payload))
    while True:
        call = channel.receive()
        channel.send(Reply.of_result(call.call_id, call.args))
