"""On a server's path, this lists the files of ours that run while the file TRACED_FILES exists."""

import os
import sys
import threading

OUTPUT, seen = os.environ["TRACED_FILES"], set()


def note_call(frame, event, argument):
    _, is_ours, name = frame.f_code.co_filename.rpartition("/minivllm/")
    if is_ours and name not in seen and os.path.exists(OUTPUT):
        seen.add(name)
        with open(OUTPUT, "a") as file:
            print(name, file=file)


sys.setprofile(note_call)
threading.setprofile(note_call)
