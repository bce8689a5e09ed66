"""Defines the journal, a scratch folder through which the supervisor and its workers exchange orders and results.

Files are used because they outlive a worker that crashes or is killed.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field

from trainconform.conformance import all_laws
from trainconform.fixtures.sweeps.probe import Options, Probe
from trainconform.fixtures.sweeps.results import Sweep
from trainconform.reports.base import Plain
from trainconform.reports.model import Device, SavedCase
from trainconform.runner.files import write_text
from trainconform.runner.target import Target

Entry = TypeVar("Entry", bound=BaseModel)
JOURNAL_VARIABLE = "TRAINCONFORM_JOURNAL"
"""The environment variable that gives a worker the journal's folder, in which it finds its order."""


class Order(BaseModel):
    """What the workers are to do."""

    target: Target
    laws: list[str]
    device: Device = "cpu"
    options: Options = Options()
    replay: SavedCase | None = None
    """The one case to run, under `trainconform replay`."""
    earlier_launches: dict[str, str] = Field(default_factory=dict)
    """Under --against, maps each launch that the change edited in the settings to its form at the other commit."""

    def probes(self) -> dict[str, Probe[Any, Any]]:
        """Returns the probes that the selected laws need, by name."""
        laws = all_laws()
        probes = {probe.name: probe for law in self.laws for probe in laws[law].probes}
        return {name: probe for name, probe in probes.items() if self.replay is None or name == self.replay.probe}

    def with_options(self, **changes: Any) -> "Order":
        return self.model_copy(update={"options": replace(self.options, **changes)})


class LoadedAdapter(BaseModel):
    """What a worker has learned by loading the adapter, which the supervisor itself never imports."""

    error: Plain | None = None
    name: str = ""
    contracts: list[str] = Field(default_factory=list)
    packages: list[str] = Field(default_factory=list)
    roots: list[tuple[Path, Path]] = Field(default_factory=list)
    """Each folder of the trainer's code, with the folder relative to which reports name its files."""
    package_paths: list[Path] = Field(default_factory=list)
    source: Path | None = None
    forced_off: list[str] = Field(default_factory=list)
    """The trainer's options that the adapter switches off outside launches."""
    adapter_files: list[Path] = Field(default_factory=list)
    stand_ins: list[str] = Field(default_factory=list)


class _ParsedFile(NamedTuple):
    data: bytes
    entry: Any


class Journal:
    """Reads and writes the files of one run's scratch folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.heartbeat = folder / "heartbeat"
        """The file that workers touch to show that they are not stuck."""
        self._last_read: dict[Path, _ParsedFile] = {}

    def _read(self, file: Path, model: type[Entry]) -> Entry | None:
        """Reads an entry. The supervisor polls many times a second, so a file is parsed only when it has changed."""
        try:
            data = file.read_bytes()
        except FileNotFoundError:
            return None
        parsed = self._last_read.get(file)
        if parsed is None or parsed.data != data:
            parsed = _ParsedFile(data, model.model_validate_json(data))
            self._last_read[file] = parsed
        entry: Entry = parsed.entry
        return entry

    def _file(self, probe: str, suffix: str) -> Path:
        return self.folder / (probe.replace("/", ".") + suffix)

    def traceback_file(self, probe: str) -> Path:
        """Returns the file to which faulthandler writes if the worker hangs or crashes."""
        return self._file(probe, ".traceback")

    def claim(self, probe: str) -> bool:
        """Returns True to the first worker that asks for this probe, and False to all others."""
        try:
            self._file(probe, ".claimed").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def write_order(self, order: Order) -> None:
        write_text(self.folder / "order.json", order.model_dump_json(by_alias=True))

    def order(self) -> Order:
        return Order.model_validate_json((self.folder / "order.json").read_bytes())

    def write_loaded(self, loaded: LoadedAdapter) -> None:
        write_text(self.folder / "loaded.json", loaded.model_dump_json())

    def loaded(self) -> LoadedAdapter | None:
        return self._read(self.folder / "loaded.json", LoadedAdapter)

    def write_sweep(self, sweep: Sweep) -> None:
        write_text(self._file(sweep.probe, ".json"), sweep.model_dump_json())

    def sweep(self, probe: str) -> Sweep | None:
        return self._read(self._file(probe, ".json"), Sweep)
