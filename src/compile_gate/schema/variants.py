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
    RANKS = "the case does not set `ranks`"
    REAL_RANKS = "the other ranks are simulated"
    OWN_DEVICE = "its ranks share a device"
    WORKLOAD = "a command has no calls that the gate could replay"
    VALUES = "the command has no `values`"


class Builder(enum.Enum):
    """The way in which a workload becomes the function that is called."""

    EAGER = enum.auto()  # nothing is compiled, not even by libraries that would compile on their own
    COMPILE = enum.auto()  # the gate calls `torch.compile`
    OWN = enum.auto()  # the factory compiled or captured by itself
    EXPORT = enum.auto()  # the gate exports it, compiles that with AOTInductor, and loads the package

    @property
    def traits(self) -> frozenset[Trait]:
        """The traits that this builder gives a case, which decide the checks that apply."""
        if self is Builder.EAGER:
            return frozenset()
        return frozenset({Trait.COMPILED} if self is Builder.EXPORT else {Trait.COMPILED, Trait.DYNAMO})

    @classmethod
    def of(cls, definition: Mapping[str, str]) -> "Builder":
        """Return the builder of a case's subject, from the definition that a measurement or a baseline holds."""
        if "eager_only" in definition:
            return cls.EAGER
        if definition.get("compiler") == "aoti":
            return cls.EXPORT
        return cls.OWN if "self_compiled" in definition else cls.COMPILE


def traits_of(definition: Mapping[str, str], *, cuda: bool) -> frozenset[Trait]:
    """Return the traits of a case, from the definition that a measurement or a baseline holds."""
    group = definition.get("process_group")
    has = {
        Trait.CUDA: cuda,
        Trait.GRADIENTS: "grad" in definition,
        Trait.RANKS: group is not None,
        Trait.REAL_RANKS: group != "fake",
        Trait.OWN_DEVICE: group != "gloo" or definition.get("ranks") == "1",
        Trait.WORKLOAD: "command" not in definition,
        Trait.VALUES: "command" not in definition or "values" in definition,
    }
    return Builder.of(definition).traits | {trait for trait, holds in has.items() if holds}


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
    """One way to build a case. `OWN` or `EXPORT` replaces `COMPILE` if the case or its workload asks for that."""

    builder: Builder
    revision: Revision = Revision.CHANGE
    precision: Precision = Precision.DECLARED
    random_numbers: RandomNumbers = RandomNumbers.NATIVE

    @property
    def compiled(self) -> bool:
        return Trait.COMPILED in self.builder.traits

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
        return f"{name} build" + (" of the base revision" if self.revision is Revision.BASE else "")


EAGER = Variant(builder=Builder.EAGER)
COMPILED = Variant(builder=Builder.COMPILE)
REFERENCE = Variant(builder=Builder.EAGER, precision=Precision.WIDE)
PERTURBED = Variant(builder=Builder.EAGER, precision=Precision.PERTURBED)
ALIGNED = Variant(builder=Builder.COMPILE, random_numbers=RandomNumbers.ALIGNED)
