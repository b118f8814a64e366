"""Heuristics that tell from a script's source whether running it has side effects, or needs arguments."""

import ast
import re
from collections.abc import Iterator

_UPLOADS = "may upload"
_DELETES = "may delete or move files"
_WRITES = "may write files"
_STARTS = "may start other programs"
# What a call may do, by a word in the name of its function.
_BY_WORD = {
    _UPLOADS: {"upload", "push", "publish", "deploy", "commit"},
    _DELETES: {"delete", "rm"},
    _WRITES: {"save", "write", "writer", "dump", "checkpointer", "trainer"},
}
# What a call may do, by its whole name. One word is not enough here, since
# `post_attention_layernorm` and `move_to_device` are harmless.
_BY_NAME = {
    _UPLOADS: {"post", "put", "put_object", "sendall", "urlopen"},
    _DELETES: {"remove", "unlink", "rmtree", "rmdir", "removedirs", "rename", "move", "truncate"},
    _WRITES: {"savez", "savez_compressed", "savetxt", "savefig", "tofile", "to_csv", "to_json", "to_parquet"},
    _STARTS: {"system", "popen", "exec", "execv", "execvp"},
}
# What a file may do, by a module that it imports.
_BY_MODULE = {
    _UPLOADS: {"wandb", "mlflow", "comet_ml", "neptune", "clearml", "boto3", "requests", "httpx", "paramiko"},
    _DELETES: {"shutil"},
    _WRITES: {"hydra", "lightning", "pytorch_lightning"},
    _STARTS: {"subprocess", "runpy", "submitit", "ray", "modal"},
}
_HARMLESS = {"tqdm.write", "sys.stdout.write", "sys.stderr.write", "ctx.save_for_backward", "platform.system"}


def words_in(name: str) -> set[str]:
    """Return the words of a name in snake case or in camel case."""
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+", name)}


def _dotted_name(node: ast.expr) -> str:
    """Return the dotted name of an expression, such as "torch.save"."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted_name(node.value)}.{node.attr}".lstrip(".")
    return getattr(node, "id", "")


def _opens_to_write(call: ast.Call) -> bool:
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    texts = (argument.value for argument in arguments if isinstance(argument, ast.Constant))
    return any(re.fullmatch(r"[wax][bt+]*|r[bt]?\+[bt]?", str(text)) for text in texts)


def _effects_of_a_name(name: str) -> list[str]:
    by_name = [effect for effect, names in _BY_NAME.items() if name in names]
    if by_name:
        return by_name
    return [effect for effect, words in _BY_WORD.items() if words & words_in(name)]


def _effects_of_a_call(call: ast.Call) -> Iterator[str]:
    dotted = _dotted_name(call.func)
    name = dotted.rpartition(".")[2]
    if dotted in _HARMLESS:
        return
    yield from (f"{effect} (`{dotted}`)" for effect in _effects_of_a_name(name))
    if dotted in ("os.replace", "torch.onnx.export") or (name == "open" and _opens_to_write(call)):
        yield f"{_WRITES} (`{dotted}`)"


def _effects_of_an_import(node: ast.Import | ast.ImportFrom) -> Iterator[str]:
    for alias in node.names:
        imported_from = getattr(node, "module", None)
        dotted_name = imported_from or alias.name
        module = dotted_name.partition(".")[0]
        for effect, modules in _BY_MODULE.items():
            if module in modules:
                yield f"{effect} (`{module}`)"
        if alias.asname:  # calls will use the alias, so check the original name here
            yield from (f"{effect} (`{alias.name}`)" for effect in _effects_of_a_name(alias.name))


def first_effect(tree: ast.Module) -> str:
    """Return the first side effect found, such as "may write files (`torch.save`)", or an empty string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            effects = list(_effects_of_a_call(node))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            effects = list(_effects_of_an_import(node))
        else:
            continue
        if effects:
            return effects[0]
    return ""


def _is_required(call: ast.Call) -> bool:
    """Whether this call of argparse's `add_argument` declares a required argument."""
    keywords = {keyword.arg: getattr(keyword.value, "value", None) for keyword in call.keywords}
    if keywords.get("required") is True:
        return True
    if not call.args:
        return False
    name = getattr(call.args[0], "value", "-")
    is_positional = not str(name).startswith("-")
    return is_positional and keywords.get("nargs") not in ("?", "*")


def needs_arguments(tree: ast.Module) -> bool:
    """Whether the script declares a required argument with argparse."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(_is_required(call) for call in calls if getattr(call.func, "attr", "") == "add_argument")
