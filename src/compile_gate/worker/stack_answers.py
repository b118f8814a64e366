"""Telling the engine where the main thread stands, whatever that is waiting for.

A thread answers, since it holds the GIL while it reads the frames. A signal handler, such as faulthandler's, can meet
them half made and crash the process.
"""

import _thread
import os
import sys


def _answer(requests: int, answers: int, thread: int) -> None:
    """It calls no Python function, or `host_work` would count that."""
    while os.read(requests, 1):
        frame, text = sys._current_frames().get(thread), ""
        while frame:
            text += f"{frame.f_lineno or 0} {frame.f_code.co_filename}\0"
            frame = frame.f_back
        os.write(answers, text.encode("utf-8", "surrogateescape"))


def start(pipe: str, file: str) -> None:
    """For each byte sent to the named `pipe`, append this thread's frames to `file`, the innermost first."""
    os.mkfifo(pipe, 0o600)
    requests, answers = os.open(pipe, os.O_RDWR), os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    # Not through `threading`, whose threads are taken to be the workload's.
    _thread.start_new_thread(_answer, (requests, answers, _thread.get_ident()))
