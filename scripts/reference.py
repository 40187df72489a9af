"""Prints docs/telemetry.md, with the tables between its markers made anew from the catalogue.

.venv/bin/python scripts/reference.py --write
"""

import re
import sys
from pathlib import Path

from otel_llmstats import catalogue

PAGE = Path(__file__).parents[1] / "docs/telemetry.md"


def table(*rows):
    head, *body = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def names(attributes):
    text = ", ".join(f"`{name}`" for name in attributes)
    return text.replace(", ".join(f"`{name}`" for name in catalogue.REQUEST_LABELS), "*request*")


def kind(metric):
    if not metric.buckets:
        return metric.kind
    return f"{metric.kind}, {metric.buckets[0]:.10g} to {metric.buckets[-1]:.10g}"


TABLES = {
    "spans": table(
        ("Name", "Parent", "Attributes"),
        *((f"`{span.name}`", span.parent, names(span.attributes)) for span in catalogue.SPANS),
    ),
    "metrics": table(
        ("Name", "Kind", "Unit", "Meaning", "Attributes"),
        *(
            (f"`{it.name}`", kind(it), f"`{it.unit}`", it.description, names(it.attributes))
            for it in catalogue.METRICS.values()
        ),
    ),
    "attributes": table(
        ("Name", "Meaning"), *((f"`{name}`", text) for name, text in catalogue.ATTRIBUTES.items())
    ),
}

page = re.sub(
    r"(?s)(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
    lambda found: f"{found[1]}{TABLES[found[2]]}\n{found[3]}",
    PAGE.read_text(encoding="utf-8"),
)
if "--write" in sys.argv:
    PAGE.write_text(page, encoding="utf-8")
else:
    print(page, end="")
