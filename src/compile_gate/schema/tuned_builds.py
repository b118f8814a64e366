"""The request for a build that compiles in another way than its case says."""

from compile_gate.schema.protocol import Prepare
from compile_gate.schema.tuning import CompileSettings


class PrepareTuned(Prepare):
    """`Prepare`, with settings that take the place of those in every call of `torch.compile`."""

    settings: CompileSettings
