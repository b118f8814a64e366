"""Record what the installed torch logs for a few tiny functions, as samples for the tests of the gate's parsers.

    python scripts/record_logs.py [FOLDER]

It writes VERSION.json to FOLDER, by default tests/torch_compat/log_samples. With a GPU it writes VERSION-cuda.json too.
"""

import json
import logging
import os
import re
import sys
import sysconfig
import tempfile
import warnings
from contextlib import ExitStack, nullcontext
from pathlib import Path

import torch

from compile_gate.torch_compat import hooks, inductor
from compile_gate.torch_compat.dynamo import DynamoWatch
from compile_gate.torch_compat.patches import tap

REPOSITORY = Path(__file__).resolve().parents[1]


def branch_on_data():
    def step(x):
        return x.sin() if x.sum() > 0 else x.cos()

    torch.compile(step, backend="eager")(torch.ones(2))


def item():
    def step(x):
        return x * x.sum().item()

    torch.compile(step, backend="eager")(torch.ones(2))


def printing():
    def step(x):
        print(end="")
        return x.sin()

    torch.compile(step, backend="eager")(torch.ones(2))


def size_from_data():
    def step(x):
        return x.nonzero() + 1

    torch.compile(step, backend="eager")(torch.ones(2))


def break_in_a_loop():
    def step(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    torch.compile(step, backend="eager")(torch.ones(2))


def backend_error():
    def backend(graph, inputs):
        raise torch._subclasses.fake_tensor.DataDependentOutputException(torch.ops.aten._local_scalar_dense.default)

    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(2))


def new_shape():
    step = torch.compile(lambda x: x.sin(), backend="eager")
    step(torch.ones(2))
    step(torch.ones(3))


def new_dtype():
    step = torch.compile(lambda x: x.sin(), backend="eager")
    step(torch.ones(2))
    step(torch.ones(2, dtype=torch.float64))


def new_number():
    step = torch.compile(lambda x, count: x * count, backend="eager")
    step(torch.ones(2), 2)
    step(torch.ones(2), 3)


def new_grad_mode():
    step = torch.compile(lambda x: x.sin(), backend="eager")
    step(torch.ones(2))
    with torch.no_grad():
        step(torch.ones(2))


def recompile_limit():
    step = torch.compile(lambda x: x.sin(), backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        step(torch.ones(2))
        step(torch.ones(3))


def suppressed_error():
    def backend(graph, inputs):
        raise RuntimeError("planted")

    with torch._dynamo.config.patch(suppress_errors=True):
        torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(2))


@torch.compiler.allow_in_graph
def unknown_to_the_cache(x):
    return x @ x


def uncachable_function():
    torch.compile(lambda x: unknown_to_the_cache(x))(torch.ones(2, 2))


def uncachable_pass():
    def custom_pass(graph):
        return graph

    with torch._inductor.config.patch(post_grad_custom_post_pass=custom_pass):
        torch.compile(lambda x: x @ x)(torch.ones(2, 2))


def mutated_input():
    def step(x):
        return x.mul_(0.5).softmax(-1)

    compiled = torch.compile(step, mode="reduce-overhead")
    for _ in range(3):
        compiled(torch.ones(4, 8, device="cuda"))


def work_on_the_cpu():
    def step(x):
        return (x.sin().cpu() + 1).cuda().cos()

    compiled = torch.compile(step, mode="reduce-overhead")
    for _ in range(3):
        compiled(torch.ones(4, 8, device="cuda"))


def sync():
    x = torch.ones(2, device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        x.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


ON_THE_CPU = (
    *(branch_on_data, item, printing, size_from_data, break_in_a_loop, backend_error),
    *(new_shape, new_dtype, new_number, new_grad_mode, recompile_limit, suppressed_error),
    *(uncachable_function, uncachable_pass),
)
ON_CUDA = (mutated_input, work_on_the_cpu, sync)


def without_local_paths(text):
    """Replace this machine's folders with neutral ones."""
    text = text.replace(str(Path(torch.__file__).parents[1]), "/site-packages")
    text = text.replace(sysconfig.get_path("stdlib"), "/python")
    text = text.replace(os.environ["TORCHINDUCTOR_CACHE_DIR"], "/cache")
    text = text.replace(str(REPOSITORY), "/project")
    # torch shortens a path in a guard's comment by dropping its start.
    return re.sub(rf"(?<=# )\S*{Path(__file__).name}", f"scripts/{Path(__file__).name}", text)


def record(scenario):
    """Run a scenario, and return its messages by the log that they came from."""
    messages = {}

    def listen(undo, name, loggers, level):
        for logger in loggers:
            tap(undo, logger, lambda record: messages.setdefault(name, []).append(record.getMessage()), level)

    torch.compiler.reset()
    with ExitStack() as undo:
        watch = DynamoWatch(undo, nullcontext)
        listen(undo, "dynamo_warnings", [torch._dynamo.convert_frame.log], logging.WARNING)
        caches = [torch._functorch._aot_autograd.autograd_cache.log, torch._inductor.codecache.log]
        listen(undo, "caches", caches, logging.INFO)
        if scenario in ON_CUDA:
            listen(undo, "skips", inductor.cudagraph_loggers(torch._inductor.cudagraph_utils), logging.DEBUG)
            partitions = inductor.cudagraph_loggers(torch._inductor.scheduler, torch._inductor.utils)
            listen(undo, "partitions", partitions, logging.DEBUG)
        shown = undo.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        scenario()
    messages["graph_breaks"] = [message.text for message in watch.breaks]
    messages["recompiles"] = [message.text for message in watch.recompiles]
    if scenario is sync:
        messages["warnings"] = [str(warning.message) for warning in shown]
    return {name: list(map(without_local_paths, texts)) for name, texts in sorted(messages.items()) if texts}


def write(file, scenarios):
    samples = {"torch": torch.__version__, "scenarios": {scenario.__name__: record(scenario) for scenario in scenarios}}
    file.write_text(json.dumps(samples, indent=1) + "\n")
    print(f"Wrote {file}")


def main():
    folder = REPOSITORY / "tests" / "torch_compat" / "log_samples"
    if len(sys.argv) > 1:
        folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    version = ".".join(torch.__version__.split(".")[:2])
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # a cached graph would log less
        for reason in hooks.try_all().values():
            print(f"Warning: {reason}")
        write(folder / f"{version}.json", ON_THE_CPU)
        if torch.cuda.is_available():
            write(folder / f"{version}-cuda.json", ON_CUDA)


if __name__ == "__main__":
    main()
