"""A child for the tests: it sends back each call's arguments, after its own payload."""

import zmq

from minivllm.ipc.channel import Channel
from minivllm.ipc.rpc import Call, Reply


def main(payload, lifeline):
    channel = Channel(zmq.Context(), Call).accept(f"{lifeline.socket_folder}/test")
    lifeline.remove_socket_folder()
    channel.send(Reply.of_result(0, payload))
    while True:
        call = channel.receive()
        channel.send(Reply.of_result(call.call_id, call.args))
