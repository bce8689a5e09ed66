"""Tests a slime without `build_dp_schedule`, under the shipped adapter and under that of the field record."""

from benchmarks.field.adapters.slime_adapter import PacksOnEachRank
from tests.forks import examine
from tests.test_language_model_adapters import modes_of
from trainconform.adapters import Slime


def slime_of(folder):
    for package in ("slime", "slime/ray", "slime/utils"):
        (folder / package).mkdir()
        (folder / package / "__init__.py").touch()
    (folder / "slime/ray/rollout.py").touch()
    return folder


def test_a_slime_without_the_planner_is_an_error_that_names_it(tmp_path):
    check = examine(Slime(slime_of(tmp_path)), "packing.cap")["packing.cap"]
    assert check.outcome == "error" and "dp_schedule" in check.message


def test_the_records_adapter_splits_dynamic_batches_only_where_slime_has_them(tmp_path):
    adapter = PacksOnEachRank(slime_of(tmp_path))
    assert "split" in adapter.contracts
    assert modes_of(adapter, "split") == ["fixed-batch", "fixed-batch-balance-data"]
    (tmp_path / "slime/ray/rollout.py").write_text("def _compute_dynamic_global_batch_size(self, samples): ...")
    assert "dynamic-batch" in modes_of(adapter, "split")
