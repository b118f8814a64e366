"""Variations, which are calls that a case does not declare, and what trying them showed."""

from typing import Literal

from compile_gate.schema.record import Location, Record
from compile_gate.schema.values import Comparison

VariationKind = Literal[
    "declared",  # nothing is changed. It shows how far rounding moves each value.
    "data",
    "extreme_values",
    "number",
    "strides",
    "size",
    "weights",  # the parameters are halved in place
    "load_state_dict",
    "train",
    "eval",
    "grad",
    "no_grad",
    "autocast",
    "inference_mode",
    "warm_cache",
    "cold_cache",
]
CHANGES_WEIGHTS: tuple[VariationKind, ...] = ("weights", "load_state_dict")
UNKNOWN_OPERATOR = "unknown"  # stands for the cause of a value that does not repeat, if no operator was found

Operation = Literal[
    "set",  # a Python number becomes `number`
    "roll",  # by one place along each of `dims`
    "scale",  # by `number`
    "transpose",  # in memory only
    "channels_last",
    "offset",  # the tensor becomes a slice that does not begin at the start of its storage
    "clamp",  # indices are kept within the new length
    # The others cut `dims[0]` to its new length, and differ in how they extend it.
    "repeat",
    "repeat_scaled",  # each repeat is a little smaller, so that no two rows tie
    "repeat_interleave",  # keeps the order of a sorted tensor
    "count_on",  # continues a range
]


class Edit(Record):
    """One change to one argument of a call. `path` names the argument, such as "args[0]['mask']".

    For a change of size, `length` is the declared length. The new one is `slope` times the variation's size, plus
    `offset`.
    """

    path: str
    operation: Operation
    dims: tuple[int, ...] = ()
    number: int | float = 0
    length: int = 0
    slope: int = 1
    offset: int = 0

    def new_length(self, size: int) -> int:
        return self.slope * size + self.offset

    def repeats(self, size: int) -> int:
        """Return how many copies of the declared tensor it takes to reach the new length."""
        return -(-self.new_length(size) // self.length)


class Variation(Record):
    """A declared call with one thing changed. It is made in that call's place, once the declared calls have run."""

    kind: VariationKind
    call: int = 0
    edits: tuple[Edit, ...] = ()
    parameters: tuple[str, ...] = ()  # the names of those that it changes
    size: int = 0
    declared_size: int = 0
    size_step: int = 1  # the guards accept only sizes that lie a multiple of this from the declared one
    compiles: bool = False  # it may compile anew, which only `deep` allows
    after: tuple["Variation", ...] = ()  # these run first, for the compiles that they cause

    @property
    def subject(self) -> str:
        """What it changes. Wrong variations with one subject make one finding, which a baseline knows by this name."""
        if self.kind in CHANGES_WEIGHTS:
            return "weights"
        if self.kind == "size":
            return f"size of {self.edits[0].path}, dim {self.edits[0].dims[0]}"
        if self.kind == "number":
            return f"value of {self.edits[0].path}"
        return self.kind


class KnownVariation(Record):
    """A wrong variation, as a baseline keeps it."""

    subject: str
    size: int = 0  # the smallest that was seen to be wrong
    deep: bool = False  # it needs a new compile


class KnownVariations(Record):
    """What a baseline keeps of the `variations` check."""

    wrong: tuple[KnownVariation, ...] = ()
    deep: bool = False  # the variations that need a new compile were tried too
    checkpoint_keys: tuple[str, ...] = ()  # the starts of the `state_dict` keys that differ from eager's
    unordered_sums: tuple[str, ...] = ()  # the operators that the compiled code may sum in another order in each run


class WrongVariation(Record):
    """A variation that fresh builds have shown to be wrong. Either `values` or `error` says how."""

    variation: Variation
    values: Comparison | None = None
    error: str = ""
    location: Location | None = None  # of the error

    @property
    def as_known(self) -> KnownVariation:
        variation = self.variation
        return KnownVariation(subject=variation.subject, size=variation.size, deep=variation.compiles)


class UnorderedSum(Record):
    """An operator that Inductor compiled to atomic adds. With `backward`, those are in its backward."""

    operator: str
    backward: bool = False
    location: Location | None = None
    code: str = ""


class Unrepeated(Record):
    """A value that eager repeats bit for bit and the compiled build does not, with the operators that may cause it."""

    path: str
    causes: tuple[UnorderedSum, ...] = ()


class VariationResults(Record):
    """The variations of one run. Only those that `ran_compiled` are evidence."""

    ran_compiled: int = 0
    refused: int = 0  # by the guards
    dropped: int = 0  # eager refused them, or gave values that cannot be compared
    reason: str = ""  # why none was tried
    wrong: tuple[WrongVariation, ...] = ()
    unrepeated: Unrepeated | None = None
