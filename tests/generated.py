"""Builds the docs that are derived from the code. `python -m tests.generated` rewrites them."""

import json

from tests.commands import ROOT
from trainconform.conformance import all_laws
from trainconform.contract.policies import CONTRACTS, choices
from trainconform.reports.model import Report
from trainconform.runner.stages import home_stage

MARK = "<!-- From here on, `python -m tests.generated` writes this page from the checks' docstrings. -->\n"


def laws_page():
    lines = [(ROOT / "docs/laws.md").read_text(encoding="utf-8").partition(MARK)[0] + MARK.strip()]
    for contract in CONTRACTS:
        lines += ["", f"## {contract}", ""]
        if policy_fields := [f"`{name}`: {values}" for name, values in choices(contract).items()]:
            lines += [f"Policies: {'; '.join(policy_fields)}.", ""]
        lines += ["| id | level | stage | law | cost in training |", "|---|---|---|---|---|"]
        lines += [
            f"| `{law.id}` | {law.level} | {home_stage(law, 'cpu').split('-')[1]} | {law.statement} | {law.cost} |"
            for law in all_laws().values()
            if law.contract == contract
        ]
    return "\n".join(lines) + "\n"


def report_schema():
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Report.model_json_schema()}
    schema["required"].insert(0, "schema")
    return json.dumps(schema, indent=1, ensure_ascii=False) + "\n"


PAGES = {"docs/laws.md": laws_page, "docs/report.schema.json": report_schema}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (ROOT / name).write_text(write(), encoding="utf-8")
