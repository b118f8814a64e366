"""Times live builds, and keeps other work off the device meanwhile.

`sampling.py` takes a sample, `interference.py` watches the machine meanwhile, and `samples.py` sums samples up.
`device_lock.py` has the lock files, which a case holds through `case_lock.py` and a worker through `worker_lock.py`.
"""
