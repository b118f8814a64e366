"""The ways in which one case can be built."""

import enum
from collections.abc import Mapping

from compile_gate.schema.record import Record


class Trait(enum.Enum):
    """A property that a case needs for a check to apply. The value is the reason shown when the case lacks it."""

    COMPILED = "the case is eager-only"
    CUDA = "the case does not run on CUDA"
    GRADIENTS = "the workload does not set `grad=True`"
    DYNAMO = "an exported model is one graph, which is compiled ahead of time"
    TORCH_KERNELS = "the model runs in another runtime than torch's"
    RANKS = "the case does not set `ranks`"
    NO_RANKS = "the case sets `ranks`"
    REAL_RANKS = "the other ranks are simulated"
    OWN_DEVICE = "its ranks share a device"
    WORKLOAD = "a command has no calls that the gate could replay"
    OWN_PROCESS = "for a region, it is checked on the command as a whole"
    EAGER_SIDE = "a package that a script loads has no eager side"
    DECLARED = "a region declares no metrics"
    VALUES = "the command has no `values`"


class Builder(Record):
    """A way to turn a workload into the function that is called.

    This record holds all that the gate knows of a builder without importing torch. `source` names the function that
    does the work, which follows the protocol `BuildFunction` in `plugins.py`.
    """

    name: str
    source: str = ""  # "module:function"; empty for a plugin's
    traits: frozenset[Trait]  # what it gives a case, which decides the checks that apply
    phase: str = "preparing its passes"  # what the progress line says while it works
    backends: tuple[str, ...] | None = None  # the values of `backend=` that it takes, if not all

    @property
    def is_ahead_of_time(self) -> bool:
        """Whether it builds the whole model before the first call, as an exporter does."""
        return Trait.COMPILED in self.traits and Trait.DYNAMO not in self.traits


EAGER_BUILDER = Builder(
    name="eager", source="compile_gate.worker.builders:eager", traits=frozenset({Trait.TORCH_KERNELS})
)
DEFAULT_COMPILER = Builder(
    name="compile",
    source="compile_gate.worker.builders:torch_compile",
    traits=frozenset({Trait.COMPILED, Trait.DYNAMO, Trait.TORCH_KERNELS}),
)
AOT_INDUCTOR = Builder(
    name="aoti",
    source="compile_gate.worker.aot_inductor:build",
    traits=frozenset({Trait.COMPILED, Trait.TORCH_KERNELS}),
    phase="exporting",
    backends=("inductor",),
)
ONNX = Builder(
    name="onnx",
    source="compile_gate.onnx_runtime.builder:build",
    traits=frozenset({Trait.COMPILED}),
    phase="exporting",
    backends=(),
)
BUILDERS = {builder.name: builder for builder in (EAGER_BUILDER, DEFAULT_COMPILER, AOT_INDUCTOR, ONNX)}
# The values that `@case(compiler=...)` takes without a plugin.
COMPILERS = tuple(name for name, builder in BUILDERS.items() if Trait.COMPILED in builder.traits)


def builder_named(name: str) -> Builder:
    """Return the builder of this name. Those of plugins are all alike, so stored results need no plugin."""
    return BUILDERS.get(name) or Builder(name=name, traits=frozenset({Trait.COMPILED}), phase="building", backends=())


def builder_of(definition: Mapping[str, str]) -> Builder:
    """Return the builder of a case's subject, from the definition that a measurement or a baseline holds."""
    if "eager_only" in definition:
        return EAGER_BUILDER
    return builder_named(definition.get("compiler", DEFAULT_COMPILER.name))


def traits_of(definition: Mapping[str, str], *, cuda: bool) -> frozenset[Trait]:
    """Return the traits of a case, from the definition that a measurement or a baseline holds."""
    group = definition.get("process_group")
    has = {
        Trait.CUDA: cuda,
        Trait.GRADIENTS: "grad" in definition,
        Trait.RANKS: group is not None,
        Trait.NO_RANKS: group is None,
        Trait.REAL_RANKS: group != "fake",
        Trait.OWN_DEVICE: group != "gloo" or definition.get("ranks") == "1",
        **dict.fromkeys((Trait.OWN_PROCESS, Trait.DECLARED), "region" not in definition),
        Trait.EAGER_SIDE: "region" not in definition or "compiler" not in definition,
        Trait.WORKLOAD: "command" not in definition,
        Trait.VALUES: "command" not in definition or "values" in definition,
    }
    return builder_of(definition).traits | {trait for trait, holds in has.items() if holds}


class Revision(enum.Enum):
    """The version of the project's code that a build runs."""

    CHANGE = enum.auto()  # the working tree
    BASE = enum.auto()  # the commit that `--against` or `--base` names


class Precision(enum.Enum):
    """The dtypes and rounding that a build computes with."""

    DECLARED = enum.auto()  # the dtypes that the workload's code names
    WIDE = enum.auto()  # wider dtypes, to tell rounding from faults
    PERTURBED = enum.auto()  # the declared dtypes with other rounding, to find results that are ill-conditioned


class RandomNumbers(enum.Enum):
    """The source of a build's random numbers."""

    NATIVE = enum.auto()  # whatever the builder generates
    ALIGNED = enum.auto()  # the same numbers as eager draws, which changes the generated code


class Variant(Record):
    """One way to build a case."""

    compiled: bool  # it is built by the case's compiler. If not, even libraries that compile on their own run eagerly.
    revision: Revision = Revision.CHANGE
    precision: Precision = Precision.DECLARED
    random_numbers: RandomNumbers = RandomNumbers.NATIVE
    is_repeat: bool = False  # the same build was made before

    @property
    def label(self) -> str:
        """The variant's name in messages and in the names of log files."""
        name = "compiled" if self.compiled else "eager"
        if self.precision is Precision.WIDE:
            name = "reference"
        elif self.precision is Precision.PERTURBED:
            name = "perturbed"
        elif self.random_numbers is RandomNumbers.ALIGNED:
            name = "aligned"
        if self.is_repeat:
            name = f"second {name}"
        if self.revision is Revision.BASE:
            return f"{name} build of the base revision"
        return f"{name} build"


EAGER = Variant(compiled=False)
COMPILED = Variant(compiled=True)
EAGER_AGAIN = Variant(compiled=False, is_repeat=True)  # shows whether eager repeats its own values
COMPILED_AGAIN = Variant(compiled=True, is_repeat=True)  # a command's run with warm caches
REFERENCE = Variant(compiled=False, precision=Precision.WIDE)
PERTURBED = Variant(compiled=False, precision=Precision.PERTURBED)
ALIGNED = Variant(compiled=True, random_numbers=RandomNumbers.ALIGNED)
