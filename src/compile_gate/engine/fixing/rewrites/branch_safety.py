"""Decides whether the side of a branch that is not taken can harm values or gradients.

That side gets a gradient of zero, and zero times infinity is NaN. No run can rule this out, since the declared calls
may never have the data that the branch guards against. So it is decided from the code.
"""

import libcst as cst

from compile_gate.engine.fixing.rewrites.expressions import code, is_number, is_variable, method_name, receiver
from compile_gate.engine.fixing.rewrites.source import ParsedFile, find_all

# These accept any input, and their backward only passes, flips or drops the gradient.
_PASSING_GRADIENTS = frozenset(
    "abs clamp clamp_max clamp_min clip clone contiguous detach finfo full_like masked_fill maximum minimum "  # noqa: SIM905
    "nan_to_num neg mean ones_like relu sign sum zeros_like".split()
)
# These never raise, whatever the data, but their backward multiplies by it.
_NEVER_RAISING = frozenset(
    "cos exp expm1 log log1p log2 norm pow reciprocal rsqrt sigmoid sin sqrt square tanh".split()  # noqa: SIM905
)
# These have a pole or a limited domain, or overflow easily.
_SINGULAR = frozenset(
    "acos acosh asin atanh cholesky div divide exp expm1 inv inverse log log10 log1p log2 log_softmax logit "  # noqa: SIM905
    "logsumexp pow reciprocal rsqrt softmax solve sqrt std tan true_divide".split()
)
_METADATA = ("shape", "dtype", "device", "size", "new_zeros", "new_ones", "new_full")
_WITHOUT_GRADIENT = ("_like", "detach")


def _is_nonzero_number(node: cst.BaseExpression) -> bool:
    return is_number(node) and any(digit in code(node) for digit in "123456789")


def can_always_run(node: cst.BaseExpression) -> bool:
    """Whether an expression may be computed on any data and then dropped, as `torch.where` does."""
    if is_number(node) or is_variable(node):
        return True
    match node:
        case cst.UnaryOperation(operator=cst.Minus() | cst.Plus()):
            return can_always_run(node.expression)
        case cst.BinaryOperation(operator=cst.Add() | cst.Subtract()):
            return can_always_run(node.left) and can_always_run(node.right)
        case cst.BinaryOperation(operator=cst.Multiply()) if is_number(node.left):
            return can_always_run(node.right)
        case cst.BinaryOperation(operator=cst.Multiply()) if is_number(node.right):
            return can_always_run(node.left)
        case cst.BinaryOperation(operator=cst.Divide()) if _is_nonzero_number(node.right):
            return can_always_run(node.left)
        case cst.Attribute():
            return method_name(node.value) == "finfo"
        case cst.Call() if method_name(node) in _PASSING_GRADIENTS:
            parts = [receiver(node), *(argument.value for argument in node.args)]
            return code(parts[0]) != "self" and all(can_always_run(part) for part in parts)
    return False


def inputs_to_mask(node: cst.BaseExpression) -> list[cst.BaseExpression] | None:
    """Return the parts of an expression that must be masked so that it may always be computed, or None if it may not.

    `torch.where(taken, part, 1)` lets no gradient through to a part when the side is not taken, not even a NaN.
    """
    if is_number(node):
        return []
    if can_always_run(node):
        return [node]
    parts: list[cst.BaseExpression]
    match node:
        case cst.BinaryOperation(operator=cst.Divide()) if can_always_run(node.left) and can_always_run(node.right):
            parts = [node.right]  # the dividend then gets a gradient of 0 / 1
        case cst.BinaryOperation(operator=cst.Add() | cst.Subtract() | cst.Multiply() | cst.Divide() | cst.Power()):
            parts = [node.left, node.right]
        case cst.UnaryOperation(operator=cst.Minus()):
            parts = [node.expression]
        case cst.Call() if method_name(node) in _PASSING_GRADIENTS | _NEVER_RAISING and code(receiver(node)) != "self":
            parts = [argument.value for argument in node.args if code(argument.value) not in ("True", "False", "None")]
            if code(receiver(node)) != "torch":
                parts.insert(0, receiver(node))
        case _:
            return None
    found = []
    for part in parts:
        inputs = inputs_to_mask(part)
        if inputs is None:
            return None
        found += inputs
    return found


def names_with_gradient(node: cst.CSTNode) -> set[str]:
    """Return the names in an expression, without those of which it reads only the shape or a detached copy."""
    if isinstance(node, cst.Name):
        return {node.value}
    if isinstance(node, cst.Attribute) and node.attr.value in _METADATA:
        return set()
    if isinstance(node, cst.Call) and (method_name(node) or "").endswith(_WITHOUT_GRADIENT):
        return set()
    return {name for child in node.children for name in names_with_gradient(child)}


def _is_singular(node: cst.CSTNode) -> bool:
    """Whether code has an operation that gives inf or NaN on some data, such as a division or a logarithm."""
    for operation in find_all(node, cst.BinaryOperation):
        if isinstance(operation.operator, cst.Divide) and not _is_nonzero_number(operation.right):
            return True
        if isinstance(operation.operator, cst.Power) and not isinstance(operation.right, cst.Integer):
            return True
    return any(method_name(call) in _SINGULAR for call in find_all(node, cst.Call))


def drops_a_singular_value(source: ParsedFile, branch: cst.CSTNode, one_sided: set[str], shared: set[str]) -> bool:
    """Whether a variable that only one side reads was computed, before the branch, by a division or the like.

    The original code sends no gradient there when the other side is taken. `torch.where` and `torch.cond` both do.
    """
    function = source.function_of(branch)
    if function is None:
        return False
    statements = [*find_all(function, cst.Assign), *find_all(function, cst.AugAssign)]
    statements += find_all(function, cst.AnnAssign)
    waiting, seen = set(one_sided), set(shared)
    while waiting:
        variable = waiting.pop()
        seen.add(variable)
        for statement in statements:
            assert isinstance(statement, (cst.Assign, cst.AugAssign, cst.AnnAssign))
            targets = statement.targets if isinstance(statement, cst.Assign) else [statement.target]
            sets_it = any(name.value == variable for target in targets for name in find_all(target, cst.Name))
            is_earlier = source.lines_of(statement).start < source.lines_of(branch).start
            if not sets_it or not is_earlier or statement.value is None:
                continue
            divides_in_place = isinstance(getattr(statement, "operator", None), (cst.DivideAssign, cst.PowerAssign))
            if divides_in_place or _is_singular(statement.value):
                return True
            waiting |= {name.value for name in source.locals_in(statement.value)} - seen
    return False
