"""The API with which suites declare their cases and workloads.

Each declaration is validated where it is made, so that an error names the user's line.
"""

from __future__ import annotations

import enum
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, overload

from compile_gate.schema.variants import DEFAULT_COMPILER, builder_named
from compile_gate.text.quantities import TIME_UNITS, parse_quantity
from compile_gate.text.wording import suggest

if TYPE_CHECKING:
    import torch

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
MAX_GRID = 10_000
MAX_RANKS, MAX_SIMULATED_RANKS = 64, 65_536
Factory = TypeVar("Factory", bound=Callable[..., Any])


class DeclarationError(TypeError):
    """A case or workload was declared wrongly."""


class Skipped(BaseException):
    """The signal that `ctx.skip` raises. It is not an `Exception`, so a factory's own handlers let it through."""


def _require(condition: object, message: str) -> None:
    if not condition:
        raise DeclarationError(message)


class Call:
    """The arguments of one call of the workload."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs


@dataclass(frozen=True)
class Do:
    """An action between calls. It runs uncompiled and untimed, in every pass."""

    action: Callable[[], object]

    def __post_init__(self) -> None:
        _require(callable(self.action), f"Do takes a function without arguments, not {type(self.action).__name__}")


@dataclass(frozen=True)
class Metric:
    """A figure of your own to gate: a number, or a function that computes one from the outputs of a pass."""

    value: float | Callable[[list[Any]], float]
    unit: str = ""
    better: Literal["lower", "higher"] = "lower"

    def __post_init__(self) -> None:
        _require(self.better in ("lower", "higher"), f'Metric: better is "lower" or "higher", not {self.better!r}')
        _require(isinstance(self.unit, str), "Metric: unit is a string")
        _require(
            callable(self.value) or hasattr(self.value, "__float__"),
            f"Metric: the value is a number or a function of the outputs, not {type(self.value).__name__}",
        )


@dataclass(frozen=True)
class Reported:
    """A stage that the model times itself: `read(output)` gives its duration in `unit`."""

    read: Callable[[Any], float]
    unit: str = "s"

    def __post_init__(self) -> None:
        _require(callable(self.read), "Reported takes a function from a call's output to a duration")
        _require(self.unit in TIME_UNITS, f"Reported: unit is one of {', '.join(TIME_UNITS)}, not {self.unit!r}")


@dataclass(frozen=True)
class Context:
    """The `ctx` argument of a factory, which describes the build that the factory is making."""

    device: torch.device
    compiled: bool
    compile_kwargs: dict[str, Any]
    rank: int = 0
    world_size: int = 1

    def skip(self, reason: str) -> NoReturn:
        """Skip the case, and show the reason in the report."""
        raise Skipped(str(reason))


@dataclass
class Workload:
    """A callable and the calls to feed it. One run through the calls is a pass, and the gate makes several.

    Args:
        fn: Any callable or module, uncompiled.
        calls: `Call(...)` or tuples of positional arguments, in order. A `Do(action)` among them is not timed.
        self_compiled: If true, the gate does not compile `fn`. The factory itself compiles or captures a CUDA graph
            when `ctx.compiled` is true.
        grad: Turns autograd on. Unless the call runs `backward()`, the gate backpropagates from its outputs.
        state: Tensors, and objects with a `state_dict()`, to compare after the calls and restore between passes.
            A dict gives them the names that reports use.
        reset: Runs before each later pass, to restore state that the gate cannot reach.
        context: Returns a context manager to enter around each call, such as `torch.inference_mode`.
        compare: Takes an output, and returns the part of it to compare.
        verify: Gets the outputs of a pass. `numerics` fails if it raises, or returns a False or a zero anywhere.
        items: The number of samples or tokens in a call, for throughput.
        stages: Parts to time, by name: a module, a bound method, `(owner, "attribute")` or `Reported(...)`.
        metrics: Figures of your own to gate, by name: a number or a `Metric`.
        info: Facts to show in the table that `--scorecard` writes.
        dynamic_shapes: For an exported model, as for `torch.export.export`.
    """

    fn: Callable[..., Any]
    calls: Sequence[Call | Do | tuple[Any, ...]]
    _: KW_ONLY
    self_compiled: bool = False
    grad: bool = False
    state: Sequence[Any] | Mapping[str, Any] = ()
    reset: Callable[[], object] | None = None
    context: Callable[[], AbstractContextManager[Any]] | None = None
    compare: Callable[[Any], Any] | None = None
    verify: Callable[[list[Any]], object] | None = None
    items: float | None = None
    stages: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, Metric | float] = field(default_factory=dict)
    info: Mapping[str, object] = field(default_factory=dict)
    dynamic_shapes: Any = None

    def __post_init__(self) -> None:
        _require(callable(self.fn), f"Workload: fn must be callable, not {type(self.fn).__name__}")
        _require(isinstance(self.calls, (list, tuple)), "Workload: calls is a list, such as [Call(x)]")
        for index, step in enumerate(self.calls):
            _require(
                isinstance(step, (Call, Do, tuple)),
                f"Workload: calls[{index}] is a {type(step).__name__}; write Call(x), a tuple (x,) or Do(action)",
            )
        _require(any(not isinstance(step, Do) for step in self.calls), "Workload: calls needs at least one Call")
        _require(isinstance(self.state, (list, tuple, dict)), "Workload: state is a list, such as [model, optimizer]")
        for name in ("reset", "context", "compare", "verify"):
            value = getattr(self, name)
            _require(value is None or callable(value), f"Workload: {name} must be a function")
        _require(self.items is None or _is_positive(self.items), "Workload: items must be a positive number")
        for name in ("stages", "metrics", "info"):
            value = getattr(self, name)
            _require(
                isinstance(value, Mapping) and all(isinstance(key, str) for key in value),
                f"Workload: {name} is a dict with names as keys",
            )


def _is_positive(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 0 < value < math.inf


def value_name(value: object) -> str | None:
    """Return a parameter value's name in a case's id, or None if it has no name that is the same in every process."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, (bool, int, float, str)):
        return str(value)
    if isinstance(value, (tuple, list)):
        parts = [value_name(part) for part in value]
        if None in parts:
            return None
        return "x".join(str(part) for part in parts)
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device", "memory_format"):
        return str(value).removeprefix("torch.")
    name = getattr(value, "__name__", None)
    if isinstance(name, str) and name.isidentifier():
        return name
    return None


def _parse_axis(name: str, values: object) -> dict[str, Any]:
    """Validate one axis of the grid, and return it as {name in the id: value}."""
    if isinstance(values, Mapping):
        pairs: list[tuple[str | None, Any]] = [(value_name(key), value) for key, value in values.items()]
    elif isinstance(values, (list, tuple, range)):
        pairs = [(value_name(value), value) for value in values]
    else:
        raise DeclarationError(f"case: {name} needs a list of values, not a {type(values).__name__}")
    _require(pairs, f"case: {name} has no values")
    axis: dict[str, Any] = {}
    for label, value in pairs:
        if label is None:
            raise DeclarationError(
                f"case: a {type(value).__name__} in {name} has no stable name; "
                f'name the values with a dict, such as "{name}": {{"small": ...}}'
            )
        _require(label.isprintable(), f"case: the value {label!r} of {name} holds a control character")
        _require(label not in axis, f"case: {name} has two values named {label!r}, which would share one id")
        axis[label] = value
    return axis


@dataclass(frozen=True)
class Declaration:
    """One `@case`: a factory and its grid."""

    factory: Callable[..., Any]
    axes: dict[str, dict[str, Any]]
    compile_axes: tuple[str, ...]
    compile_kwargs: dict[str, Any]
    devices: tuple[str, ...]
    requires: tuple[str, ...]
    timeout_s: float | None
    eager_only: bool
    exclusive: bool
    ranks: int | None
    simulate: bool


def grid(axes: Mapping[str, Mapping[str, Any]]) -> Iterable[dict[str, str]]:
    """Return every combination of the axes' values, each as {axis: name of the value}."""
    return (dict(zip(axes, labels, strict=True)) for labels in itertools.product(*axes.values()))


declared: list[Declaration] = []


def _as_strings(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    """Return an option that is a string or a list of strings as a tuple."""
    values = (value,) if isinstance(value, str) else value
    _require(
        isinstance(values, (list, tuple)) and all(isinstance(item, str) for item in values),
        f"case: {name} is a string or a list of strings",
    )
    return tuple(values)


def _timeout_in_seconds(timeout: float | str | None) -> float | None:
    try:
        if isinstance(timeout, str):
            seconds: float | None = parse_quantity(timeout, "us") / 1e6
        else:
            seconds = timeout
    except ValueError as error:
        raise DeclarationError(f"case: timeout: {error}") from None
    _require(
        seconds is None or _is_positive(seconds), f"case: timeout is a positive number of seconds, not {timeout!r}"
    )
    return seconds


def _check_ranks(ranks: int | None, simulate: bool) -> None:
    _require(ranks is not None or not simulate, "case: simulate=True needs ranks=N, the size of the job")
    max_ranks = MAX_SIMULATED_RANKS if simulate else MAX_RANKS
    _require(
        ranks is None or (type(ranks) is int and 1 <= ranks <= max_ranks),
        f"case: ranks is a whole number from 1 to {max_ranks:,}, not {ranks!r}",
    )


def _check_compiler(name: str, backend: object, eager_only: bool) -> None:
    """Check what goes with a compiler. Its name is checked later, once the plugins are known."""
    builder = builder_named(name)
    if eager_only:
        _require(builder is DEFAULT_COMPILER, f'case: eager_only has no compiler, so drop compiler="{name}"')
    if backend is not None and builder.backends is not None:
        _require(backend in builder.backends, f'case: compiler="{name}" takes no other backend')


def _check_signature(factory: Callable[..., Any], params: Iterable[str]) -> None:
    _require(inspect.isfunction(factory), "case decorates a function; give its options by keyword")
    try:
        inspect.signature(factory).bind(None, **dict.fromkeys(params))
    except TypeError as error:
        wanted = ", ".join(["ctx", *params])
        raise DeclarationError(f"case: {factory.__name__} must accept ({wanted}): {error}") from None


@overload
def case(factory: Factory, /) -> Factory: ...
@overload
def case(
    *,
    params: Mapping[str, Sequence[Any] | Mapping[str, Any]] | None = ...,
    backend: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = ...,
    mode: str | Sequence[str] | None = ...,
    dynamic: bool | None = ...,
    fullgraph: bool = ...,
    options: Mapping[str, Any] | None = ...,
    devices: str | Sequence[str] = ...,
    requires: str | Sequence[str] = ...,
    timeout: float | str | None = ...,
    eager_only: bool = ...,
    exclusive: bool = ...,
    ranks: int | None = ...,
    simulate: bool = ...,
    compiler: str | Sequence[str] = ...,
) -> Callable[[Factory], Factory]: ...
def case(
    factory: Factory | None = None,
    /,
    *,
    params: Mapping[str, Sequence[Any] | Mapping[str, Any]] | None = None,
    backend: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    mode: str | Sequence[str] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    options: Mapping[str, Any] | None = None,
    devices: str | Sequence[str] = ("cpu", "cuda"),
    requires: str | Sequence[str] = (),
    timeout: float | str | None = None,
    eager_only: bool = False,
    exclusive: bool = False,
    ranks: int | None = None,
    simulate: bool = False,
    compiler: str | Sequence[str] = DEFAULT_COMPILER.name,
) -> Factory | Callable[[Factory], Factory]:
    """Declare a factory `(ctx, **params) -> Workload` as a case, or as a grid of cases.

    Args:
        params: The grid: for each argument of the factory, a list of values or a dict that names them.
        backend: As for `torch.compile`. A list is an axis of the grid.
        mode: As for `torch.compile`. A list is an axis of the grid.
        dynamic: As for `torch.compile`.
        fullgraph: As for `torch.compile`.
        options: As for `torch.compile`. With "onnx" or a plugin's builder, they are that builder's own.
        devices: "cpu", "cuda" or both. On another device the case is skipped.
        requires: Requirements such as "torch>=2.11". If one is not met, the case is skipped.
        timeout: Seconds, or a duration such as "5min", for each part of the work: the factory, a pass, a measurement.
        eager_only: There is no compiled build. Time, memory, kernels, NaN and `verify` are still gated.
        exclusive: The case fits on the device only once, so its builds run one at a time, with no other case.
        ranks: Each build is this many processes, whose default process group is ready when the factory runs.
        simulate: One process acts as rank 0 of `ranks`. Values and times are not checked.
        compiler: "compile" for `torch.compile`, "aoti" for AOTInductor, "onnx" for ONNX Runtime, or a plugin's
            builder. A list is an axis.
    """
    _require(params is None or isinstance(params, Mapping), 'case: params is a dict, such as {"batch": [1, 8]}')
    axes = {name: _parse_axis(name, values) for name, values in (params or {}).items()}
    settings: dict[str, Any] = {"backend": backend, "mode": mode, "dynamic": dynamic, "options": options}
    settings = {name: value for name, value in settings.items() if value is not None}
    if fullgraph:
        settings["fullgraph"] = True
    settings["compiler"] = compiler
    compile_axes = tuple(
        name for name in ("compiler", "backend", "mode") if isinstance(settings.get(name), (list, tuple))
    )
    for name in compile_axes:
        _require(name not in axes, f"case: {name} is an axis twice, in params and as {name}=")
        axes[name] = _parse_axis(name, settings.pop(name))
    if mode is not None:
        for name in _as_strings("mode", mode):
            _require(name in MODES, f"case: unknown mode {name!r}.{suggest(name, MODES)}")
    for name in _as_strings("compiler", compiler):
        _check_compiler(name, backend, eager_only)
    _check_ranks(ranks, simulate)
    _require(mode is None or options is None, "case: torch.compile takes mode or options, not both")
    _require(options is None or isinstance(options, Mapping), "case: options is a dict")
    _require(dynamic is None or isinstance(dynamic, bool), "case: dynamic is True, False or None")
    _require(math.prod(map(len, axes.values())) <= MAX_GRID, f"case: the grid has more than {MAX_GRID:,} cases")
    device_types = _as_strings("devices", devices)
    _require(
        device_types and set(device_types) <= {"cpu", "cuda"}, f'case: devices holds "cpu" or "cuda", not {devices!r}'
    )
    requirements = _as_strings("requires", requires)
    timeout_s = _timeout_in_seconds(timeout)

    def register(function: Factory) -> Factory:
        _check_signature(function, list(params or {}))
        declaration = Declaration(
            factory=function,
            axes=axes,
            compile_axes=compile_axes,
            compile_kwargs=settings,
            devices=device_types,
            requires=requirements,
            timeout_s=timeout_s,
            eager_only=eager_only,
            exclusive=exclusive,
            ranks=ranks,
            simulate=bool(simulate),
        )
        declared.append(declaration)
        return function

    if factory is None:  # used as `@case(...)`
        return register
    return register(factory)
