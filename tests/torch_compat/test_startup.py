"""Workers that are forked from one server cannot block each other."""

import pytest
from support import UNTIMED


@pytest.mark.slow
def test_a_worker_that_dies_with_tqdms_lock_blocks_no_other(project):
    project.write("compile-gate.toml", 'timeout = "60s"')
    project.suite(
        """
        import tqdm

        @case(eager_only=True)
        def dies(ctx):
            tqdm.tqdm.get_lock().acquire()
            os._exit(1)

        @case(backend="aot_eager")
        def later(ctx):
            return Workload(torch.sin, [(torch.ones(2),)])
        """
    )
    run = project.gate("refresh", *UNTIMED, "--jobs", "1")
    assert [case["verdict"] for case in run.results["cases"]] == ["error", "pass"], run.output
