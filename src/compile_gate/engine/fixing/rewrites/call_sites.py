"""Changes what a caller passes to compiled code, so that its guards hold from call to call."""

from collections.abc import Iterator, Sequence

import libcst as cst

from compile_gate.engine.fixing.rewrites.expressions import bare, operand
from compile_gate.engine.fixing.rewrites.source import NodeEdit, ParsedFile, Rewrite, find_all
from compile_gate.text.wording import listed, quote

_ONLY_THE_SUITE = "Only the suite's calls change. Your other callers need the same change."
_AS_A_TENSOR = "The compiled function now gets a tensor, whose arithmetic has that tensor's dtype and not Python's."
_COPIED = "A tensor that is not contiguous is now copied, so a write to it in the call no longer reaches the caller."


def parameters_at(source: ParsedFile, line: int) -> list[str]:
    """Return the names of the parameters that a caller passes to the function around a line."""
    functions: list[cst.FunctionDef | cst.Lambda]
    functions = [*source.nodes_at(line, cst.FunctionDef), *source.nodes_at(line, cst.Lambda)]
    if not functions:
        return []
    parameters = functions[-1].params
    names = [parameter.name.value for parameter in (*parameters.posonly_params, *parameters.params)]
    return names[1:] if names[:1] == ["self"] else names


def calls_at(source: ParsedFile, line: int) -> list[cst.Call]:
    """Return the calls on a line that may be of a compiled callable: all but those of torch and of builtins."""
    calls = source.nodes_at(line, cst.Call)
    return [call for call in calls if not source.imported_name(call.func).startswith(("torch.", "builtins."))]


def declared_calls(source: ParsedFile, line: int) -> list[cst.Call]:
    """Return each `Call(...)` in the factory whose first decorator is on this line."""
    for function in find_all(source.module, cst.FunctionDef):
        if function.decorators and line in source.lines_of(function.decorators[0]):
            calls = find_all(function.body, cst.Call)
            return [call for call in calls if source.imported_name(call.func) == "compile_gate.Call"]
    return []


def _arguments(call: cst.Call, parameters: Sequence[str], names: Sequence[str]) -> Iterator[cst.BaseExpression]:
    """Yield what a call passes for the parameters of these names."""
    if any(argument.star for argument in call.args):
        return
    for index, argument in enumerate(call.args):
        name = parameters[index] if index < len(parameters) else f"args[{index}]"
        if argument.keyword:
            name = argument.keyword.value
        if name in names:
            yield argument.value


def passing(
    source: ParsedFile, calls: Sequence[cst.Call], parameters: Sequence[str], names: Sequence[str], kind: str
) -> list[Rewrite]:
    """Return the rewrite of these calls that avoids a recompile on a "value" or a "layout" of the named parameters."""
    arguments = [argument for call in calls for argument in _arguments(call, parameters, names)]
    if not arguments:
        return []
    quoted = listed([quote(name) for name in names])
    if kind == "value":
        summary, changes = f"Pass {quoted} as a tensor.", [_AS_A_TENSOR]
        new = [f"torch.tensor({bare(argument)})" for argument in arguments]
    else:
        summary, changes = f"Make {quoted} contiguous before the call.", [_COPIED]
        new = [f"{operand(argument)}.contiguous()" for argument in arguments]
    if source.imported_name(calls[0].func) == "compile_gate.Call":
        changes.append(_ONLY_THE_SUITE)
    edits = (NodeEdit(argument, (cst.parse_expression(text),)) for argument, text in zip(arguments, new, strict=True))
    return [Rewrite(source, summary, tuple(edits), changes=tuple(changes))]
