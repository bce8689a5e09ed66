"""Certifies one version of a trainer, and says how the report differs from the record."""

import json
import os
import shutil
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.field.record import Run
from trainconform.fixtures.adapters import SHIPPED

ADAPTERS = Path(__file__).with_name("adapters")
# Two runs side by side may need the same release.
_INSTALLING = threading.Lock()
_NARROWED = """from {module} import {base}


class Narrowed({base}):
    def policies_for(self, contract):
        declared = super().policies_for(contract)
        return [policy for policy in declared if policy.mode in {modes!r} or contract not in {contracts!r}]
"""


class NoReport(Exception):
    """A release did not install, or the run ended without a report."""


def install(release: str, packages: Path) -> Path:
    """Installs a release into a folder of its own, without the dependencies, which nox pins once for all versions."""
    folder = packages / release.replace("==", "-")
    if not folder.is_dir():
        # The folder is renamed once it is complete, so that an interrupted install is never taken for a finished one.
        partial = packages / f"{folder.name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        command = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:", "--target", str(partial)]
        process = subprocess.run([*command, release], capture_output=True, text=True)
        if process.returncode:
            raise NoReport(f"pip could not install {release}: {process.stderr.strip()[-300:]}")
        partial.rename(folder)
    return folder


def _write_narrowed_adapter(run: Run, out: Path) -> str:
    """Writes a subclass of the row's adapter that has only the row's modes, and returns its `--adapter` name."""
    if run.row.adapter in SHIPPED:
        module, base = "trainconform.adapters", SHIPPED[run.row.adapter].target.partition(":")[2]
    else:
        file, _, base = run.row.adapter.partition(":")
        module = Path(shutil.copy(ADAPTERS / file, out)).stem
    contracts = [name.partition(".")[0] for name in run.select]
    (out / "narrowed.py").write_text(
        _NARROWED.format(module=module, base=base, modes=run.row.modes, contracts=contracts)
    )
    return "narrowed.py:Narrowed"


def certify(run: Run, source: Path | None, packages: Path, out: Path) -> list[dict[str, Any]]:
    """Runs the suite as the row says, and returns the checks of the report, which is left in `out`."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    adapter = run.row.adapter if run.row.adapter in SHIPPED else str(ADAPTERS / run.row.adapter)
    if run.row.modes:
        adapter = _write_narrowed_adapter(run, out)
    imported = []
    if run.row.settings or adapter == "job":
        with _INSTALLING:
            import_module("tests.trl_jobs").lay_out(out)
        (out / "trainconform.toml").write_text(f'adapter = "{adapter}"\n{run.row.settings}', encoding="utf-8")
    if adapter == "job":
        # The job is the project in `out`, and it imports the trainer from the checkout.
        imported = [str(source)] if source else []
        source = out
    options = ["--adapter", adapter, "--out", "report", "-n", "1"]
    options += ["--source", str(source)] if source else []
    options += ["--select", ",".join(run.select)] if run.select else []
    options += ["--launch", run.row.launch] if run.row.launch else []
    options += [word for setting in run.row.set for word in ("--set", setting)]
    with _INSTALLING:
        path = [*imported, *(str(install(release, packages)) for release in run.releases), os.environ.get("PYTHONPATH")]
    process = subprocess.run(
        [sys.executable, "-m", "trainconform", "run", *options],
        cwd=out,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
        capture_output=True,
        text=True,
    )
    report = out / "report" / "report.json"
    if not report.is_file():
        raise NoReport(f"the run left no report: {(process.stdout + process.stderr).strip()[-300:]}")
    checks: list[dict[str, Any]] = json.loads(report.read_text(encoding="utf-8"))["checks"]
    return checks


def _recorded_outcome(run: Run, check: dict[str, Any], named_laws: set[str]) -> str:
    if run.cannot_run:
        return "error"
    if check["id"] in run.warns:
        return "warned"
    if check["id"] in run.broken:
        return "failed" if check["level"] == "must" else "warned"
    # A law that the row names must really be judged.
    if check["outcome"] == "not-applicable" and check["id"] not in named_laws:
        return "not-applicable"
    return "passed"


def differences(run: Run, checks: list[dict[str, Any]]) -> list[str]:
    """Returns a sentence for each way in which the report's checks differ from the record."""
    selected = [check for check in checks if check["outcome"] not in ("not-selected", "not-claimed")]
    named = {*run.broken, *run.warns, *(name for name in run.select if "." in name)}
    mismatches = [f"{law} was not judged" for law in sorted(named - {check["id"] for check in selected})]
    for check in selected:
        recorded = _recorded_outcome(run, check, named)
        if check["outcome"] != recorded:
            mismatches.append(
                f"{check['id']} is {check['outcome']}, and recorded as {recorded}. {check['message']}".strip()
            )
    reported = [[check["message"], check.get("failure"), check.get("also")] for check in selected]
    if (run.broken or run.warns or run.cannot_run) and run.row.says not in json.dumps(reported, ensure_ascii=False):
        mismatches.append(f"the report does not say {run.row.says!r}")
    return mismatches if selected else ["no law was judged"]
