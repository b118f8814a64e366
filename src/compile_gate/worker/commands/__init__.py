"""Support for running a command unchanged, with the observers attached in each of its Python processes.

`launch.py` starts the command, and `serving.py` takes a server through its run. In each of the command's processes,
Python runs `sitecustomize.py`, which makes an `Attachment` at the first compile. That logs the calls, and
saves what the observers of `process.py` saw. In a replay, it pauses the script and hands over to `replay.py`.
"""
