"""Describes a variation in words, and writes it as Python code to paste into a suite or a test."""

from compile_gate.schema.variations import Edit, Variation
from compile_gate.text.wording import listed, quote

_MAX_NAMED = 3
_CONDITIONS = {
    "train": "After `train()`",
    "eval": "After `eval()`",
    "grad": "With gradients enabled",
    "no_grad": "Under `no_grad`",
    "autocast": "Under bfloat16 autocast",
    "inference_mode": "In inference mode",
    "warm_cache": "After a start from a warm compile cache",
    "cold_cache": "After a start from an empty compile cache",
}
_SETUPS = {
    "weights": "for p in model.parameters(): p.detach().mul_(0.5)",
    "load_state_dict": "model.load_state_dict({n: p.roll(1) for n, p in model.named_parameters()}, strict=False)",
    "train": "model.train()",
    "eval": "model.eval()",
}
_CONTEXTS = {
    "grad": "torch.enable_grad()",
    "no_grad": "torch.no_grad()",
    "autocast": "torch.autocast(device, torch.bfloat16)",
    "inference_mode": "torch.inference_mode()",
}


def _first_names(names: tuple[str, ...]) -> str:
    """Return the first few names as a phrase, with the number of the others."""
    shown = [quote(name) for name in names[:_MAX_NAMED]]
    if len(names) > _MAX_NAMED:
        shown.append(f"{len(names) - _MAX_NAMED} more")
    return listed(shown)


def condition(variation: Variation) -> str:
    """Return how a variation differs from its declared call, as the start of a sentence."""
    paths = tuple(dict.fromkeys(edit.path for edit in variation.edits))
    match variation.kind:
        case "data":
            return f"With other values in {_first_names(paths)}"
        case "extreme_values":
            return f"With {_first_names(paths)} multiplied by {variation.edits[0].number:g}"
        case "number":
            return f"With {variation.edits[0].number} for {_first_names(paths)}"
        case "strides" if variation.edits[0].operation == "offset":
            return f"With a storage offset in {_first_names(paths)}"
        case "strides":
            return f"With other strides in {_first_names(paths)}"
        case "size":
            first = variation.edits[0]
            sizes = f"{first.new_length(variation.size):,} in place of {first.length:,}"
            return f"With a size of {sizes} in dimension {first.dims[0]} of {quote(first.path)}"
        case "weights":
            return f"After a change in place to {_first_names(variation.parameters)}"
        case "load_state_dict":
            return f"After `load_state_dict` with other values for {_first_names(variation.parameters)}"
    return _CONDITIONS[variation.kind]


def _resized(code: str, edit: Edit, size: int) -> str:
    dim, repeats = edit.dims[0], edit.repeats(size)
    if repeats > 1:
        code = {
            "repeat": f"torch.cat([{code}] * {repeats}, {dim})",
            "repeat_scaled": f"torch.cat([{code} * (1 - i / {2 * repeats}) for i in range({repeats})], {dim})",
            "repeat_interleave": f"{code}.repeat_interleave({repeats}, {dim})",
            "count_on": f"torch.cat([{code} + {edit.length} * i for i in range({repeats})], {dim})",
        }[edit.operation]
    code = f"{code}.narrow({dim}, 0, {edit.new_length(size)})"
    return f"{code}.contiguous()" if dim else code


def _edited(code: str, edit: Edit, size: int) -> str:
    """Return the code for one edit of the expression `code`. `worker/variations/arguments.py` carries it out."""
    match edit.operation:
        case "set":
            return repr(edit.number)
        case "roll":
            return f"{code}.roll({[1] * len(edit.dims)}, {list(edit.dims)})"
        case "scale":
            return f"{code}.mul({edit.number!r})"
        case "transpose":
            return f"{code}.mT.contiguous().mT"
        case "channels_last":
            return f"{code}.contiguous(memory_format=torch.channels_last)"
        case "offset":
            return f"torch.cat([{code}[:1], {code}])[1:]"
        case "clamp":
            return f"{code}.clamp(max={max(edit.new_length(size), 0)})"
    return _resized(code, edit, size)


def assignments(variation: Variation) -> list[str]:
    """Return the statements that turn `args` and `kwargs`, those of the declared call, into the variation's."""
    by_path: dict[str, str] = {}
    for edit in variation.edits:
        by_path[edit.path] = _edited(by_path.get(edit.path, edit.path), edit, variation.size)
    return [f"{path} = {code}" for path, code in by_path.items()]


def statements(variation: Variation) -> list[str]:
    """Return the statements that make the varied call of the compiled `fn`."""
    call = "fn(*args, **kwargs)"
    if variation.kind in _CONTEXTS:
        call = f"with {_CONTEXTS[variation.kind]}: {call}"
    setup = [_SETUPS[variation.kind]] if variation.kind in _SETUPS else []
    return [*setup, *assignments(variation), call]
