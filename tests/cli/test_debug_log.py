"""`--debug` shows the gate's steps and the errors that it ignores, and changes nothing else."""

import pytest
from support import UNTIMED

TOKEN = "hunter2hunter2"
SUITE = """
    import logging
    logging.basicConfig(level=logging.DEBUG, filename="users.log")

    class Lazy:
        def __getattribute__(self, name):
            raise RuntimeError("no connection with " + os.environ["MY_TOKEN"])

    @case(eager_only=True)
    def f(ctx):
        model = nn.Linear(2, 2)
        model.clients = [Lazy()]
        return Workload(model, [(torch.ones(2),)])
"""


@pytest.mark.slow
def test_debug(project):
    project.suite(SUITE)
    quiet = project.gate("refresh", *UNTIMED, MY_TOKEN=TOKEN)
    assert quiet.code == 0 and "debug " not in quiet.output and "no connection" not in quiet.output, quiet.output

    run = project.gate("check", *UNTIMED, "--debug", MY_TOKEN=TOKEN)
    assert run.code == 0 and run.case("f")["findings"] == quiet.case("f")["findings"], run.output
    assert "s/f: starting " in run.output and "for Prepare" in run.output
    assert "Went on after an error while" in run.output and "RuntimeError: no connection with ***" in run.output
    assert TOKEN not in run.output
    assert "Went on after" not in (project.root / "users.log").read_text()
