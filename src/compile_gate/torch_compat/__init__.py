"""All use of torch's private API. `compile-gate doctor` checks that it works on the installed version."""
