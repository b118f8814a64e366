"""Gate an example in a scratch folder, plant a regression, and show the comment. Further arguments go to the gate."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
BEFORE = "count = weights.sum(1).clamp(min=1)"
AFTER = "count = max(weights.sum(1).max().item(), 1)"


def gate(folder: str, expected: int, *words: str) -> None:
    print(f"\n$ compile-gate {' '.join(words)}", flush=True)
    command = [sys.executable, "-m", "compile_gate", *words, "-k", "models/encoder[mode=default]", *sys.argv[1:]]
    if (code := subprocess.run(command, cwd=folder).returncode) != expected:
        sys.exit(f"The gate exited with {code}, not {expected}.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(EXAMPLES / "zoo", Path(folder, "zoo"), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(EXAMPLES / "gate_models.py", folder)
        gate(folder, 0, "refresh")
        gate(folder, 0, "check")
        print(f"\nIn zoo/embedder.py:\n- {BEFORE}\n+ {AFTER}")
        model = Path(folder, "zoo/embedder.py")
        model.write_text(model.read_text().replace(BEFORE, AFTER))
        gate(folder, 1, "check", "--markdown", "comment.md")
        print(f"\nThe comment:\n\n{Path(folder, 'comment.md').read_text()}")


if __name__ == "__main__":
    main()
