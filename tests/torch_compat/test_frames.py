"""Which frames are the user's, and that looking at the stack keeps nothing of theirs alive."""

import gc
import sys
import tempfile
import weakref

import pytest
import torch

from compile_gate.torch_compat import frames


def test_a_function_whose_stack_was_read_frees_its_tensors_when_it_returns():
    def step():
        output = torch.ones(2)
        assert frames.live()
        return weakref.ref(output)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


@pytest.fixture
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def test_code_that_a_library_wrote_to_a_temporary_file_gives_way_to_its_caller(temporary_folder):
    generated = temporary_folder / "SAGEConv_propagate_m39wqdo_.py"
    caller = temporary_folder / "checkout" / "model.py"
    caller.parent.mkdir()
    for file in (generated, caller):
        file.write_text("out = step(x)\n")

    assert frames.event([(str(generated), 1)], "break").file is None
    assert frames.own([(str(caller), 1), (str(generated), 1)]) == (str(caller), 1)
    assert not frames.is_model_code(str(generated))


def test_a_script_in_the_temporary_folder_is_the_users(temporary_folder, monkeypatch):
    script = temporary_folder / "training.py"
    script.write_text("out = step(x)\n")
    monkeypatch.syspath_prepend(temporary_folder)

    assert frames.own([(str(script), 1)]) == (str(script), 1)


@pytest.mark.parametrize(
    ("listing", "is_library"),
    [("layers-1.0.dist-info/RECORD", True), ("layers.egg-info/SOURCES.txt", False)],
    ids=["pip install --target", "pip install -e"],
)
def test_only_what_pip_copied_into_a_folder_is_a_library(tmp_path, monkeypatch, listing, is_library):
    listed, beside = tmp_path / "layers" / "gate.py", tmp_path / "layers" / "own.py"
    for file, text in {listed: "", beside: "", tmp_path / listing: "layers/gate.py,,\n"}.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    sys.path.append(None)  # as after `sys.path.append(os.environ.get("UNSET"))`

    assert frames.is_library(str(listed)) == is_library
    assert (frames.shorten((str(listed), 3)) == "layers/gate.py:3") == is_library
    assert frames.is_model_code(str(listed))
    assert not frames.is_library(str(beside))
