"""The slime adapter on its layouts."""

from tests.test_language_model_adapters import modes_of
from trainconform.adapters import Slime


def slime_of(folder, iterator_takes, splitter_takes):
    (folder / "slime/backends/megatron_utils").mkdir(parents=True)
    (folder / "slime/ray").mkdir()
    (folder / "slime/__init__.py").touch()
    (folder / "slime/backends/megatron_utils/data.py").write_text(f"def get_data_iterator({iterator_takes}): ...")
    (folder / "slime/ray/rollout.py").write_text(f"def _split_train_data_by_dp({splitter_takes}): ...")
    return folder


def test_a_slime_that_packs_on_each_rank_is_detected(tmp_path):
    adapter = Slime(slime_of(tmp_path, "args, model, rollout_data", "self, data, dp_size"))
    assert "split" in adapter.contracts
    assert [policy.planner for policy in adapter.policies_for("packing")] == ["per-rank"]
    assert modes_of(adapter, "split") == ["fixed-batch", "fixed-batch-balance-data"]


def test_a_slime_that_has_only_moved_its_planner_is_not_taken_for_an_older_one(tmp_path):
    adapter = Slime(slime_of(tmp_path, "rollout_data", "self, data"))
    assert "split" not in adapter.contracts
    assert {policy.planner for policy in adapter.policies_for("packing")} == {"central"}
