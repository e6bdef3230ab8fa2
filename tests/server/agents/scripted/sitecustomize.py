"""On a core's path, this swaps its model for one that writes what a request's cache_salt says.

That is a JSON list of token ids, after which comes EOS. An id of -1 fails the request, and so
does one that its grammar forbids.
"""

import json
import sys

EOS = 2


def is_allowed(masks, row, token):
    if masks is None or row not in masks.rows:
        return True
    start = len(masks.bits) // len(masks.rows) * masks.rows.index(row)
    return masks.bits[start + token // 8] >> token % 8 & 1


def create_executor(config):
    from minivllm.protocol.cache import FULL, KVCacheSpec
    from minivllm.protocol.control import WeightState
    from minivllm.protocol.core import EngineInfo
    from tests.core import fake

    fake.next_token = lambda *_: EOS  # replaced below

    class ScriptedExecutor(fake.FakeExecutor):
        death_fd = None

        def collective_rpc(self, method, args, kwargs):
            assert method == "get_weight_state"
            return [WeightState("scripted")]

        def sample_tokens(self, masks=None):
            output = super().sample_tokens()()
            for row, slot in enumerate(list(output.token_ids)):
                request, tokens = self.held[slot].request, self.held[slot].token_ids
                listed = (request.cache_salt or "").partition("[")[2]  # after the key's digest
                script = [*json.loads(f"[{listed or ']'}"), EOS]
                tokens[-1] = script[len(tokens) - len(request.prompt_token_ids) - 1]
                output.token_ids[slot] = tokens[-1:]
                if tokens[-1] < 0 or not is_allowed(masks, row, tokens[-1]):
                    del output.token_ids[slot]
                    output.errors[slot] = "scripted"
            return lambda: output

        def _kv(self, *place):
            return None

    info = EngineInfo("cpu", "fake", "fake", 1024, 16, 1024, 1024, 0, 0, 1)
    return ScriptedExecutor(info, KVCacheSpec(16, 1, (FULL,)))


if "minivllm.engine.supervision.core_process" in sys.orig_argv:
    import minivllm.executor

    minivllm.executor.create_executor = create_executor
