"""Finding where a wrong value begins. It runs in workers of its own, once a Right check has failed."""
