"""The location of a revision's files."""

from compile_gate.schema.record import Record


class Tree(Record):
    """The folders from which a worker imports the project.

    For another revision, `top` is its checkout, and `instead_of` is the working tree that the checkout replaces.
    """

    root: str
    pythonpath: tuple[str, ...] = ()
    top: str | None = None
    instead_of: str | None = None
    isolation: str | None = None  # a saved `Isolation`, which keeps that revision from writing to the working tree
