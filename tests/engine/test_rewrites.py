"""What `fix` proposes for a line of source, and what it refuses to. No code runs here."""

import subprocess
import textwrap

import pytest

from compile_gate.engine.fixing.candidates import RewriteFinder
from compile_gate.engine.fixing.copies import editable_file
from compile_gate.engine.fixing.patches import Patch
from compile_gate.engine.fixing.problems import RepairTarget
from compile_gate.engine.fixing.verification import Rejection, require_not_slower
from compile_gate.errors import GateError
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.measurement import ChangedInput, Event
from compile_gate.schema.record import Location
from compile_gate.schema.repairs import FixTarget, PairedTimes
from compile_gate.torch_compat.guard_inputs import changed_inputs

pytestmark = pytest.mark.unit
SPEC = CaseSpec(id="s/one", suite_file="model.py", location=Location(file="model.py", line=1))
HEADER = "import copy, functools, gc, logging, math, warnings\nimport numpy as np\nimport torch, tqdm\n\n\ndef forward(self, x, mask):\n"


def problem_at(line, event=None, kind="break"):
    event = event or Event(kind="Data-dependent branching")
    target = FixTarget(case=SPEC.id, check="graph_breaks", message="", location=Location(file="model.py", line=line))
    return RepairTarget(kind, target, event.kind, (event,))


def proposals(tmp_path, body, event=None):
    """The patched files for a break on the line of `body` that is marked with `#!`, the preferred one first."""
    text = HEADER + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ") + "\n"
    (line,) = [number for number, code in enumerate(text.splitlines(), 1) if "#!" in code]
    (tmp_path / "model.py").write_text(text.replace(" #!", ""))
    candidates = RewriteFinder(tmp_path)
    patched = [candidates.patch([rewrite]).new for rewrite in candidates.for_problem(problem_at(line, event), SPEC)]
    return [new[tmp_path / "model.py"].decode() for new in patched]


REWRITTEN = {
    "item": ("return x / x.max().item() #!", "return x / x.max().detach()"),
    "item in a variable": ("top = float(x.max()) #!\nreturn x - top", "top = x.max().detach()"),
    "max with a floor": ("return x / max(x.std().item(), 1e-6) #!", "x.std().detach().clamp(min=1e-6)"),
    "math": ("return x * math.log(x.sum().item()) #!", "x * torch.log(x.sum().detach())"),
    "numpy": ("return torch.from_numpy(np.tanh(x.detach().cpu().numpy())) #!", "return torch.tanh(x.detach())"),
    "if": ("if x.sum().item() > 0: #!\n    x = x + 1\nreturn x", "x = torch.where(x.sum() > 0, x + 1, x)"),
    "early return": ("if not mask.any(): #!\n    return x\nreturn -x", "return torch.where(~mask.any(), x, -x)\n"),
    "expression": ("return x if mask.sum() else -x #!", "torch.where(mask.sum().bool(), x, -x)"),
    "two tests": (
        "if x.isinf().any() or x.max() > 9: #!\n    x = x.clamp(-9, 9)\nreturn x",
        "torch.where(x.isinf().any() | (x.max() > 9), x.clamp(-9, 9), x)",
    ),
    "python guard": (
        "if self.training and x.max() > 9: #!\n    x = x / 2\nreturn x",
        "    if self.training:\n        x = torch.where(x.max() > 9, x / 2, x)",
    ),
    "temporary": (
        "if x.max() > 9: #!\n    half = x / 2\n    x = half + 1\nreturn x",
        "x = torch.where(x.max() > 9, (x / 2) + 1, x)",
    ),
    "own variable in place": (
        "y = x.sin()\nif y.max() > 9: #!\n    y /= 2\nreturn y",
        "y = torch.where(y.max() > 9, y / 2, y)",
    ),
    "raise": (
        "if (x < 0).any(): #!\n    raise ValueError(f'bad \"{x}\"')\nreturn x",
        'torch._assert_async(~(x < 0).any(), "bad ...")',
    ),
    "assert": ("assert x.min() >= 0, f'got {x}' #!\nreturn x", 'torch._assert_async(x.min() >= 0, "got ...")'),
    "print": (
        "print(self.name, x.mean().item(), end='') #!\nreturn x",
        "def _log_1(name, x):\n    print(name, x.mean()",
    ),
    "log in a branch": (
        "if x.isnan().any(): #!\n    logger.warning('NaN')\nreturn x",
        "def _log_1(x):\n    if x.isnan().any():\n        logger.warning('NaN')",
    ),
    "a branch that logs and computes": (
        "if x.max() > 9: #!\n    print('big')\n    x = x / 2\nreturn x",
        "    _log_1(x)\n    x = torch.where(x.max() > 9, x / 2, x)",
    ),
    "any": ("if any(mask): #!\n    x = -x\nreturn x", "torch.where(mask.any(), -x, x)"),
    "an empty mask": (
        "if self.training and mask.any(): #!\n    x[mask] = 0\nreturn x",
        "if self.training and (torch.compiler.is_compiling() or mask.any()):",
    ),
    "an expert without tokens": (
        "for f in self.experts:\n    if not mask.any(): #!\n        continue\n"
        "    rows = mask.nonzero()[:, 0]\n    x.index_add_(0, rows, f(x[rows]))\nreturn x",
        "if not torch.compiler.is_compiling() and not mask.any():",
    ),
    "a full mask": (
        "if mask is not None and torch.all(mask == 1): #!\n    mask = None\nreturn self.attend(x, mask)",
        "if mask is not None and not torch.compiler.is_compiling() and torch.all(mask == 1):",
    ),
    "item of an indexed sum": ("return x / x[mask].sum().item() #!", "x / x[mask].sum().detach()"),
    "deepcopy": ("return x - copy.deepcopy(mask + 1) #!", "x - (mask + 1).detach().clone()"),
    "deepcopy over two lines": ("return copy.deepcopy(x #!\n    .float())", ".float().detach().clone())"),
    "Variable": ("return torch.autograd.Variable(x, requires_grad=False) #!", "return x.detach()"),
    "housekeeping": ("gc.collect() #!\nreturn x", "    if not torch.compiler.is_compiling():\n        gc.collect()\n"),
    "graph_break": ("x = x.sin(); torch._dynamo.graph_break() #!\nreturn x", "    x = x.sin()\n    return x"),
    "elif": (
        "if mask is None:\n    x = -x\nelif x.max() > 9: #!\n    x = x / 2\nreturn x",
        "        x = -x\n    else:\n        x = torch.where(x.max() > 9, x / 2, x)\n",
    ),
    "two returned values": (
        "if x.max() > 9: #!\n    return x / 2, mask\nreturn x, -mask",
        "return torch.where(x.max() > 9, x / 2, x), torch.where(x.max() > 9, mask, -mask)",
    ),
    "tests in variables": (
        "nan = x.isnan().any()\ntop = x.max()\nif nan or top > 9: #!\n    raise ValueError('bad')\nreturn x",
        'torch._assert_async(~(nan.bool() | (top > 9)), "bad")',
    ),
    "a flag after the test": (
        "if x.max() > 9 and self.training: #!\n    x = x / 2\nreturn x",
        "    if self.training:\n        x = torch.where(x.max() > 9, x / 2, x)",
    ),
    "math.isnan": ("if math.isnan(x): #!\n    raise ValueError\nreturn x", "torch._assert_async(~torch.isnan(x), "),
    "a message in a variable": (
        "if x.min() < 0: #!\n    msg = f'got {x}'\n    logging.error(msg)\n    raise ValueError(msg)\nreturn x",
        'torch._assert_async(~(x.min() < 0), "got ...")',
    ),
    "item into a tensor": ("self.rows[0] = x.item() #!\nreturn x", "self.rows[0] = x.detach().to(self.rows)"),
    "a logger in an attribute": (
        "self.log = logging.getLogger('a')\nself.log.info('%s', x) #!\nreturn x",
        "def _log_1(logger_name, x):\n    logging.getLogger(logger_name).info('%s', x)",
    ),
    "arange": ("return x.sum(torch.arange(1, x.ndim).tolist()) #!", "x.sum(list(range(1, x.ndim)))"),
    "a class": (
        "# Holds one.\nclass Box: #!\n    def __init__(self, x):\n        self.x = x\nreturn Box(x).x",
        "tqdm\n\n\n# Holds one.\nclass Box:\n    def __init__(self, x):\n        self.x = x\n\n\ndef forward(",
    ),
    "a progress bar": (
        "for n, f in enumerate(tqdm.tqdm(self.layers, desc='a')): #!\n    x = f(x)\nreturn x",
        "(self.layers if torch.compiler.is_compiling() else tqdm.tqdm(self.layers, desc='a'))",
    ),
    "trange": (
        "for _ in tqdm.trange(1, 4): #!\n    x = -x\nreturn x",
        "(range(1, 4) if torch.compiler.is_compiling() ",
    ),
    "ignored warnings": (
        "with warnings.catch_warnings(): #!\n    warnings.simplefilter('ignore')\n    return -x",
        "else warnings.catch_warnings()):\n        if not torch.compiler.is_compiling():\n            warnings.simple",
    ),
    "a cached function": (
        "@functools.cache\ndef has(name: str):\n    return open(name).read() #!\nreturn x",
        "    @functools.cache\n    @torch.compiler.assume_constant_result\n    def has(",
    ),
}
NOT_REWRITTEN = {
    "an elif that returns early": "if mask is None:\n    x = -x\nelif x.max() > 9: #!\n    return x\nreturn x / 2",
    "a branch before an elif": "if x.max() > 9: #!\n    x = -x\nelif mask is None:\n    x = x / 2\nreturn x",
    "a side that gives None": "return self.attend(x, mask if x.max() > 9 else None) #!",
    "a Python bool in a variable": "ok = math.isnan(x.max())\nassert not ok or x.max() < 9 #!\nreturn x",
    "a test that guards an attribute": "if mask.any() and self.last.ready: #!\n    x = -x\nreturn x",
    "a check that saves before it raises": "if x.max() > 9: #!\n    save(x)\n    raise ValueError\nreturn x",
    "item under a key": "self.metrics['loss'] = x.item() #!\nreturn x",
    "arange with a dtype": "return torch.arange(3, dtype=x.dtype).tolist() #!",
    "a class that reads a local": "class Box: #!\n    def get(self):\n        return x\nreturn Box().get()",
    "a class with a list": "class Box: #!\n    seen = []\nBox.seen.append(x)\nreturn Box.seen",
    "a class that counts": "class Box: #!\n    n = 0\nBox.n += 1\nreturn x * Box.n",
    "a class with a list as a default": "class Box: #!\n    def add(self, seen=[]): ...\nreturn Box().add()",
    "a bar in a variable": "bar = tqdm.tqdm(self.layers) #!\nbar.update()\nreturn x",
    "warnings that raise": "with warnings.catch_warnings(): #!\n    warnings.simplefilter('error')\n    return -x",
    "recorded warnings": "with warnings.catch_warnings(record=True) as seen: #!\n    return -x",
    "a cached function that may get a tensor": "@functools.cache\ndef of(x):\n    return dump(x) #!\nreturn of(x)",
    "a cache that is cleared": "@functools.cache\ndef of():\n    return load() #!\nof.cache_clear()\nreturn x",
    "a number that is returned": "return x, x.max().item() #!",
    "a number that is stored": "self._losses.append(x.mean().item() / self.steps) #!\nreturn x",
    "a number in an attribute": "self._total += x.sum().item() #!\nreturn x",
    "a loop count": "n = mask.sum().item() #!\nfor _ in range(n):\n    x = x + 1\nreturn x",
    "a slice": "n = int(mask.sum()) #!\nreturn x[:n]",
    "a number that is changed in place": "n = mask.item() #!\nn += 1\nreturn x * n",
    "a branch that counts": "if x.max() > 9: #!\n    self.clipped += 1\n    x = x / 2\nreturn x",
    "a branch that logs what it computed": "if x.max() > 9: #!\n    x = x / 2\n    print(x)\nreturn x",
    "a write that the mask does not limit": "if mask.any(): #!\n    x[mask] = 0\n    x[0] = 1\nreturn x",
    "a write at the mask's inverse": "if mask.any(): #!\n    x[~mask] = 0\nreturn x",
    "a variable that outlives its mask": "n = 0\nif mask.any(): #!\n    n = 1\n    x[mask] = 0\nreturn x + n",
    "weights that are no mask": "if mask.sum() > 0: #!\n    x.index_add_(0, self.rows, mask)\nreturn x",
    "indices of a wider mask": "if mask.any(): #!\n    rows = (mask | self.pad).nonzero()\n    x[rows] = 0\nreturn x",
    "a call beside a masked write": "if mask.any(): #!\n    new = self.queue.pop()\n    x[mask] = new\nreturn x",
    "a log under a Python guard": "if self.debug and x.max() > 9: #!\n    print(x)\n    x = x / 2\nreturn x",
    "a log under a random test": "if torch.rand(1).sum() < 0.5: #!\n    print(x)\n    x = x / 2\nreturn x",
    "housekeeping with a call in it": "torch.cuda.nvtx.range_push(self.names.pop()) #!\nreturn x",
    "a full mask that changes more": "if mask.all(): #!\n    mask = None\n    self.dense = True\nreturn x",
    "a Variable that gets a gradient": "return torch.autograd.Variable(x, requires_grad=True) #!",
    "a branch that writes in place": "if x.max() > 9: #!\n    x = x.div_(2)\nreturn x",
    "a branch that writes to an argument": "if x.max() > 9: #!\n    x /= 2\nreturn x",
    "a division before its guard": "n = mask.sum()\nmean = x / n\nif n > 0: #!\n    x = mean + 1\nreturn x",
    "a root before its guard": "n = (x * x).sum().sqrt()\nif n > 0: #!\n    x = x / n\nreturn x",
    "a test that guards an index": "if mask.max() < 9 and x[mask].sum() > 0: #!\n    x = -x\nreturn x",
    "a check that is caught": "try:\n    if x.max() > 9: #!\n        raise KeyError\nexcept KeyError:\n    x = -x\nreturn x",
    "a branch that saves its batch": "if x.max() > 9: #!\n    path = save(x)\n    x = x.clamp(max=9)\nreturn x",
    "a call before an early return": "if x.max() > 9: #!\n    n = self.count()\n    return -x\nreturn x",
    "a guard against NaN": "y = x / mask\nif y.isnan().any(): #!\n    y = torch.zeros_like(y)\nreturn x + y",
    "a detached guard against NaN": "y = x / mask\nif y.isnan().any(): #!\n    y = y.detach().nan_to_num()\nreturn y",
    "a test that guards an empty batch": "if x.numel() == 0 or x.max() > 9: #!\n    x = -x\nreturn x",
    "an assert with a Python test": "assert not x.dim() == 2 or x.max() < 9 #!\nreturn x",
    **{
        f"a check that `except{handled}` catches": "if x.max() > 9: #!\n    raise FloatingPointError\n"
        f"try:\n    x = -x\nexcept{handled}:\n    pass\nreturn x"
        for handled in ("", " Exception", " ArithmeticError")
    },
    "a logged tensor that changes later": "print(x) #!\nx += 1\nreturn x",
}


@pytest.mark.parametrize(("body", "expected"), REWRITTEN.values(), ids=REWRITTEN)
def test_the_first_proposal(tmp_path, body, expected):
    first = proposals(tmp_path, body)[0]
    compile(first, "model.py", "exec")
    assert expected in first


@pytest.mark.parametrize(
    ("selected", "expected"),
    [
        ("x[mask > 0].sum()", "torch.where(mask > 0, x, 0).sum()"),
        ("x[mask].mean()", "capture_dynamic_output_shape_ops"),
    ],
)
def test_a_sum_is_masked_but_no_mean_whose_sum_could_overflow(tmp_path, selected, expected):
    assert expected in proposals(tmp_path, f"return {selected} #!", Event(kind="Dynamic shape operator"))[0]


@pytest.mark.parametrize(
    ("call", "is_constant"),
    [("torch.cuda.device_count()", True), ("torch.get_num_threads()", False), ("torch.cuda.memory_allocated()", False)],
)
def test_only_what_cannot_change_is_taken_as_a_constant(tmp_path, call, is_constant):
    found = proposals(tmp_path, f"return x * {call} #!", Event(kind="torch.* op returned non-Tensor"))
    assert any("assume_constant_result" in text for text in found) == is_constant


@pytest.mark.parametrize("body", NOT_REWRITTEN.values(), ids=NOT_REWRITTEN)
def test_nothing_is_proposed_for(tmp_path, body):
    assert proposals(tmp_path, body) == []


@pytest.mark.parametrize("side", ["self.layer(x)", "x[mask]", "torch.linalg.inv(x)", "x // mask"])
def test_a_side_that_may_raise_runs_only_if_it_is_taken(tmp_path, side):
    (only,) = proposals(tmp_path, f"if mask.sum() > 0: #!\n    x = {side}\nreturn x")
    assert f"x = torch.cond(mask.sum() > 0, lambda: {side}, lambda: x.clone())" in only


@pytest.mark.parametrize(
    ("side", "masked"),
    [
        ("x / n", "x / torch.where(n > 0, n, 1)"),
        ("x.log()", "torch.where(n > 0, x, 1).log()"),
        ("x * self.inverse", "torch.where(n > 0, x, 1) * torch.where(n > 0, self.inverse, 1)"),
    ],
)
def test_a_side_that_may_give_nan_gets_masked_inputs_or_does_not_run(tmp_path, side, masked):
    last_lines = {
        text.splitlines()[-2].strip() for text in proposals(tmp_path, f"if n > 0: #!\n    x = {side}\nreturn x")
    }
    assert last_lines == {
        f"x = torch.where(n > 0, {masked}, x)",
        f"x = torch.cond(n > 0, lambda: {side}, lambda: x.clone())",
    }


@pytest.mark.parametrize(
    "data",
    [
        b"def f(x):\r\n\tif x.sum() > 0:  # why\r\n\t\tx = x + 1\r\n\treturn x\r\n",
        b"def f(x):\n  if x.sum() > 0:  # why\n    x = x + 1\n  return x",
        b"def f(x):  # coding: latin-1\n    if x.sum() > 0:  # why \xe9\n        x = x + 1\n    return x\n",
        b"\xef\xbb\xbfdef f(x):\n    if x.sum() > 0:  # why\n        x = x + 1\n    return x\n",
    ],
    ids=["tabs and CRLF", "no last newline", "not UTF-8", "a byte order mark"],
)
def test_git_applies_the_patch_and_the_rest_of_the_file_stays(tmp_path, data):
    line = 2
    if b"latin-1" in data:
        data, line = b"# coding: latin-1\n" + data, 3
    (tmp_path / "model.py").write_bytes(data)
    candidates = RewriteFinder(tmp_path)
    patch = candidates.patch(candidates.for_problem(problem_at(line), SPEC)[:1])
    subprocess.run(["git", "apply"], input=patch.diff(), cwd=tmp_path, check=True)
    new = (tmp_path / "model.py").read_bytes()
    assert new == patch.new[tmp_path / "model.py"]
    assert b"import torch" in new and b"# why" in new and new.endswith(data.splitlines(keepends=True)[-1])
    assert new.count(b"\r\n") in (0, new.count(b"\n"))


def test_git_applies_a_patch_of_a_file_with_an_odd_name(tmp_path):
    file = tmp_path / 'my "new" módel.py'
    file.write_bytes(b"a\n")
    subprocess.run(
        ["git", "apply"], input=Patch(tmp_path, {file: b"a\n"}, {file: b"b\n"}).diff(), cwd=tmp_path, check=True
    )
    assert file.read_bytes() == b"b\n"


def test_a_file_that_was_edited_meanwhile_is_not_overwritten(tmp_path):
    first, second = tmp_path / "a.py", tmp_path / "b.py"
    first.write_bytes(b"old\n")
    second.write_bytes(b"edited\n")
    with pytest.raises(GateError, match="nothing was written"):
        Patch(tmp_path, {first: b"old\n", second: b"old\n"}, {first: b"new\n", second: b"new\n"}).write()
    assert (first.read_bytes(), second.read_bytes()) == (b"old\n", b"edited\n")


def test_only_the_projects_own_files_are_edited(tmp_path):
    root = tmp_path / "project"
    for name in ("project/own.py", "project/.venv/site-packages/library.py", "elsewhere.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (root / "link.py").symlink_to(tmp_path / "elsewhere.py")
    names = ["own.py", ".venv/site-packages/library.py", "../elsewhere.py", "link.py"]
    assert [name for name in names if editable_file(root, name)] == ["own.py"]


def test_a_break_in_a_library_is_named_as_that(tmp_path):
    (tmp_path / "model.py").write_text("def f(x):\n    return library.run(x)\n")
    problem = problem_at(2, Event(kind="Data-dependent branching", library="library/run.py:7"))
    candidates = RewriteFinder(tmp_path)
    assert candidates.for_problem(problem, SPEC) == []
    assert "`library/run.py:7`" in candidates.objections(problem)[0]


@pytest.mark.parametrize(
    ("condition", "name", "dimension"),
    [
        ("tensor 'x' size mismatch at index 1. expected 6, actual 5", "x", 1),
        ("tensor 'args[0]' stride mismatch at index 0. expected 4, actual 1", "args[0]", None),
        ("2 <= batch['ids'].size()[0]", "batch['ids']", 0),
        ("self._modules['a'].step == 1", "self._modules['a'].step", None),
        ("___as_tensor(lr).item() == 0.02", "lr", None),
        ("GLOBAL_STATE changed: grad_mode", "grad_mode", None),
    ],
)
def test_the_input_of_a_failed_guard(condition, name, dimension):
    assert changed_inputs([condition]) == (ChangedInput(name=name, dimension=dimension),)


def times(*after_us):
    return (PairedTimes(before_us=100, after_us=time_us) for time_us in after_us)


def test_a_slower_patch_is_rejected():
    with pytest.raises(Rejection, match="slower"):
        require_not_slower(times(120, 110, 115), 0.05)


def test_one_slow_sample_does_not_reject_a_patch():
    assert require_not_slower(times(112, 99, 100), 0.05).after_us == pytest.approx(103.5, abs=0.1)


OPTED_OUT = """


class Store:
    @torch.compiler.disable
    def load(self): ...

    @torch.compiler.disable
    def forward(self, x): ...
"""


@pytest.mark.parametrize(
    ("call", "compiled"), [("self.store.load()", ["load"]), ("self.store(x)", ["load", "forward"])]
)
def test_a_line_that_names_a_disabled_function_gets_only_that_one_compiled(tmp_path, call, compiled):
    (tmp_path / "model.py").write_text(f"import torch\n\n\ndef step(self, x):\n    {call}\n{OPTED_OUT}")
    problem = problem_at(5, Event(kind="Skip inlining `torch.compiler.disable()`d function"))
    summaries = [rewrite.summary for rewrite in RewriteFinder(tmp_path).for_problem(problem, SPEC)]
    assert summaries == [f"Compile `{name}` too." for name in compiled]
