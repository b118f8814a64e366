"""The name of one value of a workload, which is the same in every build."""

from typing import NamedTuple

from compile_gate.schema.values import Place

END = -1  # in place of a call's index: after the last call


class Key(NamedTuple):
    check: str
    call: int
    path: str

    def place(self, pass_index: int = 0) -> Place:
        call = None if self.call == END else self.call
        return Place(check=self.check, path=self.path, call=call, pass_index=pass_index)
