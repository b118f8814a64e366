"""A background thread that reports the main thread's stack to the engine, even while the main thread is blocked.

A thread is used because it holds the GIL while it reads the frames. A signal handler, such as faulthandler's, can find
them half built and crash the process.
"""

import _thread
import os
import sys


def _answer(requests: int, answers: int, thread: int) -> None:
    """Write the stack of `thread` to `answers` for each byte read from `requests`.

    This must call no Python function, since the `host_work` check would count those calls.
    """
    while os.read(requests, 1):
        frame = sys._current_frames().get(thread)
        text = ""
        while frame:
            text += f"{frame.f_lineno or 0} {frame.f_code.co_filename}\0"
            frame = frame.f_back
        os.write(answers, text.encode("utf-8", "surrogateescape"))


def start(pipe: str, file: str) -> None:
    """Start the thread. Each byte sent to the named `pipe` appends the caller's stack to `file`, innermost first."""
    os.mkfifo(pipe, 0o600)
    requests = os.open(pipe, os.O_RDWR)
    answers = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    # Avoid `threading`: the gate assumes that the threads listed there belong to the workload.
    _thread.start_new_thread(_answer, (requests, answers, _thread.get_ident()))
