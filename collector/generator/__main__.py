"""python -m collector.generator [DIRECTORY]: writes the dashboards' JSON."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from collector.generator import devices, pools, serving

directory = (
    Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "grafana" / "dashboards"
)
for name, module in {"serving": serving, "devices": devices, "pools": pools}.items():
    text = json.dumps(module.build(), cls=JSONEncoder, indent=1)
    (directory / f"{name}.json").write_text(text + "\n", encoding="utf-8", newline="\n")
