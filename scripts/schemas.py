"""Write the JSON Schemas of the config, baselines and results into schemas/."""

from pathlib import Path
from typing import Any

from compile_gate.config.settings import Config
from compile_gate.schema.baselines import Baseline
from compile_gate.schema.files import adapter, dump_json
from compile_gate.schema.results import Results
from compile_gate.schema.versions import SCHEMA_VERSION

FOLDER = Path(__file__).parents[1] / "schemas"


def schemas() -> dict[str, dict[str, Any]]:
    found = {}
    for name, kind in (("config", Config), ("baseline", Baseline), ("results", Results)):
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **adapter(kind).json_schema()}
        if kind is Config:  # defaults are held in base units, which is not how a config writes them
            for table in (schema, *schema["$defs"].values()):
                for key in table.get("properties", {}).values():
                    if key.get("type") == ["string", "number"]:
                        key.pop("default", None)
        else:
            schema["properties"]["schema_version"] = {"enum": list(range(1, SCHEMA_VERSION + 1))}
            schema["required"].append("schema_version")
        found[f"{name}.schema.json"] = schema
    return found


if __name__ == "__main__":
    for file, schema in schemas().items():
        (FOLDER / file).write_text(dump_json(schema))
