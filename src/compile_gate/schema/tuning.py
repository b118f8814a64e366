"""The ways to compile that `explain --tune` tried on one case, and how they rank."""

from compile_gate.schema.record import Record

# A worker says in a workload's `info` what it compiled. `COMPILED_KEY` is there if the settings took effect.
# `BLOCKS_KEY` is a prefix of keys: there is one for each list of blocks, and the list's path follows the prefix.
COMPILED_KEY, BLOCKS_KEY = "tuned compiles", "tuned blocks"


class CompileSettings(Record):
    """One way to compile. With `blocks`, each repeated block is compiled by itself, and the rest runs eagerly."""

    mode: str = "default"
    dynamic: bool | None = None
    blocks: bool = False

    def keywords(self) -> list[str]:
        """Return the keyword arguments of `torch.compile` that are not at their defaults, as code."""
        keywords = [] if self.mode == "default" else [f'mode="{self.mode}"']
        return keywords if self.dynamic is None else [*keywords, f"dynamic={self.dynamic}"]

    def describe(self) -> str:
        words = ["each block", *self.keywords()] if self.blocks else self.keywords()
        return ", ".join(words) or "the defaults"


class TunedWay(Record):
    """The figures of one way that passed the checks. Its `settings` are None for eager."""

    settings: CompileSettings | None
    latency_us: float
    compile_s: float = 0.0  # with empty caches
    peak_bytes: int | None = None
    block_lists: tuple[str, ...] = ()  # the paths of the containers that hold the blocks

    def __post_init__(self) -> None:
        if self.latency_us <= 0 or self.compile_s < 0:
            raise ValueError("times must be positive")


class UnrankedWay(Record):
    settings: CompileSettings
    reason: str


class Tuning(Record):
    """The ways of one case, with the best first. Eager is among them."""

    ranked: tuple[TunedWay, ...] = ()
    unranked: tuple[UnrankedWay, ...] = ()
    problem: str = ""  # why the case cannot be tuned
