"""A --worker-extension-cls, whose import makes the core's fourth block file stop half-way."""

import io
import itertools
import time

from minivllm.worker.kv_transfer import folder as kv_folder

_files = itertools.count(1)


class _Stalling(io.FileIO):
    def write(self, data):
        data = bytes(data)
        if len(data) > kv_folder.HEADER.size and next(_files) == 4:
            super().write(data[: len(data) // 2])
            time.sleep(600)
        return super().write(data)


kv_folder.open = _Stalling


class Extension:
    pass
