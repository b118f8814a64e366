"""Maps a line number of the checked-out commit to another commit."""

import re
from pathlib import Path

from compile_gate.engine.revisions.git import Commit

_HUNK = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


def line_in(other: Commit, file: Path, line: int) -> int:
    """Return the number that a line of HEAD has in `other`, or that of the nearest line if `other` lacks it."""
    words = ("--literal-pathspecs", "diff", "--unified=0", "--inter-hunk-context=0", "--no-color", "--no-ext-diff")
    changes = other.repository.git(*words, "--no-textconv", "--text", "HEAD", other.commit, "--", str(file))
    shift = 0
    for hunk in _HUNK.findall(changes):
        start, removed, other_start, added = (int(number or 1) for number in hunk)
        if removed == 0:  # a hunk that removes nothing names the line before it
            start += 1
        if line < start:
            break
        if line < start + removed:
            return max(1, other_start)
        shift += added - removed
    return line + shift
