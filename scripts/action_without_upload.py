"""Write no-upload/action.yml: the action without its nested upload, which Enterprise Server cannot load."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILE = ROOT / "no-upload" / "action.yml"


def without_upload() -> str:
    text = (ROOT / "action.yml").read_text()
    text = re.sub(r"    - if: inputs.upload == 'true'\n(?:      .*\n)+\n", "", text)
    text = re.sub(r"  upload:\n(?:    .*\n)+", "", text)
    text = text.replace("$GITHUB_ACTION_PATH/", "$GITHUB_ACTION_PATH/../")
    return f"# Made from ../action.yml by `make generated`. Edit that one.\n{text}"


if __name__ == "__main__":
    FILE.write_text(without_upload())
