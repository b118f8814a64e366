"""Where a revision's files lie."""

from compile_gate.schema.record import Record


class Tree(Record):
    """`instead_of` is the working tree, where `top` is a checkout of another revision."""

    root: str
    pythonpath: tuple[str, ...] = ()
    top: str | None = None
    instead_of: str | None = None
    isolation: str | None = None  # the file of the `Isolation` that keeps that revision's writes from the working tree
