"""Turns a branch on data into `torch.where`, or into `torch.cond` if only the side that is taken may run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import libcst as cst
import libcst.matchers as m

from compile_gate.engine.fixing.rewrites import branch_safety, conditions, expressions
from compile_gate.engine.fixing.rewrites.conditions import Condition
from compile_gate.engine.fixing.rewrites.expressions import bare, operand
from compile_gate.engine.fixing.rewrites.source import NodeEdit, OtherSide, ParsedFile, Rewrite, edited, find_all

_RESULT = "return"  # stands for the returned value among the variables, and cannot be the name of one
_SIDE_EFFECT = "The branch does more than compute local variables, so it cannot become `torch.where` or `torch.cond`."
_SINGULAR = (
    "One side uses a value that was computed before the branch, by a division or the like. "
    "Under `torch.where` or `torch.cond`, that would get a gradient in any case, which may be NaN."
)
_NOT_A_TENSOR = "One side gives `None`, and `torch.where` and `torch.cond` choose only between tensors."
_WHERE_CHANGE = "Both sides are now computed, and the result is always a new tensor."
_COND_CHANGE = (
    "Only the side that is taken runs, and on a GPU the host still waits for the condition. "
    "Without `torch.compile`, `torch.cond` is much slower than an `if`."
)
_GRADIENT_CHANGE = (
    "A tensor that only one side reads gets a gradient of zeros from the other, and not `None`. "
    "In the declared calls, that changes no gradient."
)
_OUT_OF_PLACE: dict[type, str] = {
    cst.AddAssign: "+",
    cst.SubtractAssign: "-",
    cst.MultiplyAssign: "*",
    cst.DivideAssign: "/",
}
Values = dict[str, cst.BaseExpression]
Sides = dict[str, tuple[cst.BaseExpression, cst.BaseExpression]]


@dataclass(frozen=True)
class _Branch:
    """A branch as the value that each variable gets on either side. `make_edit` puts the choice in its place."""

    node: cst.If | cst.IfExp
    sides: Sides
    make_edit: Callable[[Condition, str], NodeEdit]
    removed: tuple[cst.CSTNode, ...] = ()  # the statements after an early `return`, which are its other side


def _is_own_variable(source: ParsedFile, target: cst.CSTNode) -> bool:
    """Whether a name only holds results that its own function computed, so that `+=` may become `+`.

    If such a result is a view after all, the comparison with the original shows it, on either side of the branch.
    """
    function = source.function_of(target)
    if not isinstance(target, cst.Name) or function is None:
        return False
    if any(name.value == target.value for name in find_all(function.params, cst.Name)):
        return False
    assignments = find_all(function, cst.Assign)
    values = [found.value for found in assignments if any(left.target.deep_equals(target) for left in found.targets)]
    is_aliased = any(found.value.deep_equals(target) for found in assignments)
    return (
        bool(values) and not is_aliased and all(isinstance(value, (cst.BinaryOperation, cst.Call)) for value in values)
    )


def _assigned_values(source: ParsedFile, statements: Sequence[cst.BaseSmallStatement]) -> Values | None:
    """Return each variable's value in terms of those before the branch, or None if the statements do anything else."""
    values: Values = {}
    for statement in statements:
        if isinstance(statement, cst.Pass):
            continue
        if isinstance(statement, cst.Return) and statement.value:
            name, value = _RESULT, statement.value
        elif isinstance(statement, cst.Assign) and len(statement.targets) == 1:
            name, value = expressions.code(statement.targets[0].target), statement.value
        elif isinstance(statement, cst.AugAssign) and _is_own_variable(source, statement.target):
            operator = _OUT_OF_PLACE.get(type(statement.operator))
            if operator is None:
                return None
            name = expressions.code(statement.target)
            left = values.get(name, cst.Name(name))
            uses = [use for use in source.locals_in(statement.value) if use.value in values]
            if uses or expressions.binds_or_suspends(statement.value) or _RESULT in values:
                return None
            right = bare(statement.value) if expressions.is_number(statement.value) else operand(statement.value)
            value = cst.parse_expression(f"{operand(left)} {operator} {right}")
        else:
            return None
        has_effects = any(map(expressions.writes_in_place, find_all(value, cst.Call)))
        if not name.isidentifier() or has_effects or expressions.binds_or_suspends(value) or _RESULT in values:
            return None
        uses = [use for use in source.locals_in(value) if use.value in values]
        values[name] = edited(
            value, [NodeEdit(use, (cst.parse_expression(operand(values[use.value])),)) for use in uses]
        )
    return values


def _is_read_later(source: ParsedFile, statement: cst.If, variable: str) -> bool:
    """Whether code outside the branch may read the value that the branch gives a variable."""
    function = source.function_of(statement)
    assert function
    own_lines = source.lines_of(statement)
    is_in_a_loop = any(isinstance(outer, (cst.For, cst.While)) for outer in source.ancestors(statement))
    for name in source.locals_in(function.body):
        line = source.lines_of(name).start
        is_in_a_closure = source.function_of(name) is not function
        may_run_later = line > own_lines.start or is_in_a_loop or is_in_a_closure
        if name.value == variable and line not in own_lines and may_run_later:
            return True
    return False


def _drops_a_call(source: ParsedFile, statement: cst.If, side: Sequence[cst.BaseSmallStatement]) -> bool:
    """Whether a side assigns the result of an unknown call to a variable that nothing reads.

    Such a call is there for its side effect, and the rewrite would remove it.
    """
    for index, assignment in enumerate(side):
        if not isinstance(assignment, cst.Assign) or branch_safety.inputs_to_mask(assignment.value) is not None:
            continue
        variable = expressions.code(assignment.targets[0].target)
        values = filter(None, (getattr(later, "value", None) for later in side[index + 1 :]))
        is_read = any(name.value == variable for value in values for name in source.locals_in(value))
        returns = isinstance(side[-1], cst.Return)
        is_kept = is_read or (not returns and _is_read_later(source, statement, variable))
        if not is_kept and find_all(assignment.value, cst.Call):
            return True
    return False


def _returned_values(taken: cst.BaseExpression, other: cst.BaseExpression) -> Sides:
    """Return the choices that two `return`s make: one for each element if they return tuples of one length."""
    plain_tuple = m.Tuple([m.AtLeastN(m.Element(), n=2)])
    if m.matches(taken, plain_tuple) and m.matches(other, plain_tuple):
        firsts, seconds = (cst.ensure_type(value, cst.Tuple).elements for value in (taken, other))
        if len(firsts) == len(seconds):
            pairs = enumerate(zip(firsts, seconds, strict=True))
            return {f"{_RESULT} {index}": (first.value, second.value) for index, (first, second) in pairs}
    return {_RESULT: (taken, other)}


def _of_if(source: ParsedFile, statement: cst.If, skipped: int) -> _Branch | None:
    """Return an `if` as a choice between values, or None if it has a side effect or a block inside it."""
    function = source.function_of(statement)
    first = expressions.small_statements(statement.body)
    if not function or first is None or isinstance(statement.orelse, cst.If):
        return None
    first = first[skipped:]
    if m.findall(function, m.Global() | m.Nonlocal()):
        return None
    second = expressions.small_statements(statement.orelse.body) if statement.orelse else []
    removed: tuple[cst.BaseStatement, ...] = ()
    if isinstance(first[-1], cst.Return) and not statement.orelse:
        block = source.parent(statement)
        if not isinstance(block, cst.IndentedBlock):  # the code after an `elif` also follows the branches before it
            return None
        removed = tuple(block.body[block.body.index(statement) + 1 :])
        second = expressions.small_statements(cst.IndentedBlock(body=removed))
    taken = _assigned_values(source, first)
    other = None if second is None else _assigned_values(source, second)
    if taken is None or other is None or (_RESULT in taken) != (_RESULT in other):
        return None
    if any(_drops_a_call(source, statement, side) for side in (first, second or [])):
        return None
    if _RESULT in taken:
        sides = _returned_values(taken[_RESULT], other[_RESULT])
        start = "return "
    else:
        names = [name for name in taken | other if _is_read_later(source, statement, name)]
        sides = {name: (taken.get(name, cst.Name(name)), other.get(name, cst.Name(name))) for name in names}
        start = f"{', '.join(names)} = "

    def make_edit(condition: Condition, choice: str) -> NodeEdit:
        text = conditions.guarded(condition.guard, start + choice)
        return NodeEdit(statement, (expressions.in_place_of(statement, text),))

    return _Branch(statement, sides, make_edit, removed) if sides else None


def _of_expression(node: cst.IfExp) -> _Branch | None:
    if any(map(expressions.writes_in_place, find_all(node, cst.Call))) or expressions.binds_or_suspends(node):
        return None
    sides = {_RESULT: (node.body, node.orelse)}
    return _Branch(node, sides, lambda _, choice: NodeEdit(node, (cst.parse_expression(choice),)))


def _inputs_to_mask(value: cst.BaseExpression) -> list[cst.BaseExpression] | None:
    return [] if branch_safety.can_always_run(value) else branch_safety.inputs_to_mask(value)


def _where(branch: _Branch, condition: Condition) -> str:
    """Return the code that picks each variable's value with `torch.where`, with risky inputs masked."""
    test = bare(condition.tensor)

    def masked(value: cst.BaseExpression, template: str) -> str:
        parts = _inputs_to_mask(value) or []
        edits = [NodeEdit(part, (cst.parse_expression(template.format(test, bare(part))),)) for part in parts]
        return bare(edited(value, edits))

    choices = []
    for taken, other in branch.sides.values():
        sides = masked(taken, "torch.where({}, {}, 1)"), masked(other, "torch.where({}, 1, {})")
        choices.append(f"torch.where({test}, {', '.join(sides)})")
    return ", ".join(choices)


def _cond(branch: _Branch, condition: Condition) -> str:
    """Return the code that computes all the variables with one `torch.cond`."""
    functions = []
    for values in zip(*branch.sides.values(), strict=True):
        # torch.cond refuses a side that returns one of its inputs.
        results = [f"{bare(value)}.clone()" if expressions.is_variable(value) else bare(value) for value in values]
        body = results[0] if len(results) == 1 else f"({', '.join(results)})"
        functions.append(f"lambda: {body}")
    return f"torch.cond({bare(condition.tensor)}, {', '.join(functions)})"


def _risks_nan_gradient(source: ParsedFile, branch: _Branch) -> bool:
    """Whether a rewrite could send a NaN gradient through a value that was computed before the branch."""
    names: list[set[str]] = []
    for values in zip(*branch.sides.values(), strict=True):
        names.append({name for value in values for name in branch_safety.names_with_gradient(value)})
    taken, other = names
    return branch_safety.drops_a_singular_value(source, branch.node, taken ^ other, taken & other)


def _why_not_rewritten(source: ParsedFile, branch: _Branch) -> str:
    """Return what speaks against choosing between the sides of a branch, or "" if nothing does."""
    if any(m.matches(value, m.Name("None")) for pair in branch.sides.values() for value in pair):
        return _NOT_A_TENSOR
    return _SINGULAR if _risks_nan_gradient(source, branch) else ""


def _rewrite(source: ParsedFile, branch: _Branch, condition: Condition, *, with_where: bool) -> Rewrite:
    choice = partial(_where if with_where else _cond, branch)
    edit = branch.make_edit(condition, choice(condition))
    inverted = branch.make_edit(condition, choice(condition.negated()))
    return Rewrite(
        source,
        f"Choose with `torch.{'where' if with_where else 'cond'}`.",
        (edit, *(NodeEdit(statement, ()) for statement in branch.removed)),
        changes=(_WHERE_CHANGE if with_where else _COND_CHANGE, _GRADIENT_CHANGE),
        other_sides=(OtherSide(condition.inverted_in_place(), inverted),),
    )


def _branches(source: ParsedFile, line: int, skipped: int = 0) -> Iterator[_Branch | None]:
    """Yield the branches whose test spans a line, with None for each that is more than a choice between values."""
    statement = conditions.if_at(source, line)
    if statement:
        yield _of_if(source, statement, skipped)
    for node in source.nodes_at(line, cst.IfExp):
        yield _of_expression(node)


def rewrites(source: ParsedFile, line: int, skipped: int = 0) -> list[Rewrite]:
    """Return the safe rewrites of the branch on a line, the preferred one first.

    The first `skipped` statements of an `if` are left out, for the caller to move elsewhere.
    """
    branch = next(_branches(source, line, skipped), None)
    condition = conditions.condition_of(source, branch.node.test) if branch else None
    if not branch or not condition or _why_not_rewritten(source, branch):
        return []
    has_one_side = isinstance(branch.node, cst.If) and not branch.node.orelse and not branch.removed
    if condition.guard and not has_one_side:
        return []
    with_cond = _rewrite(source, branch, condition, with_where=False)
    masks = [_inputs_to_mask(value) for pair in branch.sides.values() for value in pair]
    if None in masks:
        return [with_cond]
    with_where = _rewrite(source, branch, condition, with_where=True)
    is_easy_to_read = sum(len(parts or ()) for parts in masks) <= 1
    return [with_where, with_cond] if is_easy_to_read else [with_cond, with_where]


def objection(source: ParsedFile, line: int) -> str:
    """Return why the branch on a line is not rewritten, or "" if there is no branch or nothing against it."""
    statement = conditions.if_at(source, line)
    if statement and isinstance(statement.orelse, cst.If):
        return "A branch on data is not rewritten if an `elif` follows it."
    for branch in _branches(source, line):
        reason = _why_not_rewritten(source, branch) if branch else _SIDE_EFFECT
        if reason:
            return reason
    return ""
