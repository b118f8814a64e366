"""The name of one value of a workload, which is the same in every build."""

from typing import NamedTuple

from compile_gate.schema.values import Place

END = -1  # used as a call's index, it means "after the last call"


class Key(NamedTuple):
    """Names a value by the check that covers it, the index of its call, and its path."""

    check: str
    call: int
    path: str

    def place(self, pass_index: int = 0) -> Place:
        call = None if self.call == END else self.call
        return Place(check=self.check, path=self.path, call=call, pass_index=pass_index)
