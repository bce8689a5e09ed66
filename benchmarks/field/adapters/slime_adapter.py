"""An adapter for slime before 0.3, which has no `build_dp_schedule`.

Its rollout manager splits the samples among the ranks, and each rank packs its own.
"""

import pickle
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from trainconform import Adapter, PackingCase, PairId, Payload, policies
from trainconform.adapters import Slime

ROLLOUT = "slime/ray/rollout.py"
_STEPS = ("_get_rollout_data", "_convert_samples_to_train_data", "_split_train_data_by_dp")
# There is no static mode, because it is Megatron that refuses a batch which the micro-batch size does not divide.
_PER_RANK = policies.Packing(mode="dynamic", planner="per-rank", unreachable="refuse", reports_step_size=False)


def _manager(adapter: Adapter, samples: list[Any], ranks: int) -> Any:
    """Builds a `RolloutManager` without calling `__init__`, which would start the rollout engines."""
    manager = type("RolloutManager", tuple(adapter.load(ROLLOUT, f"RolloutManager.{step}") for step in _STEPS), {})()
    manager.args = SimpleNamespace(
        use_dynamic_global_batch_size="dynamic-batch" in adapter.mode,
        # A dynamic size must overrule this one, whether or not the two would keep the same samples.
        global_batch_size=2 * ranks if adapter.mode == "dynamic-batch-balance-data" else ranks,
        balance_data="balance-data" in adapter.mode,
        disable_rollout_trim_samples=False,
        load_debug_rollout_data=None,
        debug_rollout_only=False,
        advantage_estimator="grpo",
        rewards_normalization=False,
        reward_key=None,
    )
    manager.generate_rollout = lambda *args, evaluation: samples
    manager.train_parallel_config, manager.data_source = {"dp_size": ranks}, None
    manager.custom_reward_post_process_func = manager.custom_convert_samples_to_train_data_func = None
    return manager


def _parallel_state(case: PackingCase) -> SimpleNamespace:
    def data_parallel_size(with_context_parallel: bool = False) -> int:
        return case.ranks * (case.context_parallel if with_context_parallel else 1)

    stages = case.virtual_pipeline if case.virtual_pipeline > 1 else None
    return SimpleNamespace(
        get_data_parallel_world_size=data_parallel_size,
        get_data_parallel_group=lambda with_context_parallel=False: dist.group.WORLD,
        get_context_parallel_world_size=lambda: case.context_parallel,
        get_virtual_pipeline_model_parallel_world_size=lambda: stages,
    )


class PacksOnEachRank(Slime):
    assumes_cuda = True

    @property
    def contracts(self):
        return (*super().contracts, "split")

    def policies_for(self, contract):
        if contract == "split":
            return self._splits()
        return [_PER_RANK] if contract == "packing" else super().policies_for(contract)

    def _splits(self):
        has_dynamic_batches = b"def _compute_dynamic_global_batch_size(" in (self.root / ROLLOUT).read_bytes()
        batches = ["fixed-batch", "dynamic-batch"] if has_dynamic_batches else ["fixed-batch"]
        return [
            *(policies.Split(mode=batch, layout="strided", carries_schedule=False) for batch in batches),
            *(policies.Split(mode=f"{batch}-balance-data", layout="any", carries_schedule=False) for batch in batches),
        ]

    def split(self, payload: Payload[PairId], ranks: int) -> list[Payload[PairId]]:
        for name, replacement in [("put", pickle.dumps), ("get", pickle.loads)]:
            self.patch(import_module("ray"), name, replacement, why="there is no object store")
        pairs = list(payload.pairs)
        sample_class = import_module("slime.utils.types").Sample
        groups: dict[int, list[Any]] = {}
        for index, pair in enumerate(pairs):
            sample = sample_class(
                group_index=pair.sample, index=index, tokens=[index] * pair.length, response_length=1, reward=0.0
            )
            groups.setdefault(pair.sample, []).append(sample)
        manager = _manager(self, list(groups.values()), ranks)
        kept, _ = manager._get_rollout_data(rollout_id=0)
        sent = manager._split_train_data_by_dp(manager._convert_samples_to_train_data(kept), ranks)
        receive = import_module("slime.utils.data").process_rollout_data
        shards = [receive(manager.args, sent, rank, ranks) for rank in range(ranks)]
        return [Payload([pairs[tokens[0]] for tokens in shard["tokens"]], None, None) for shard in shards]

    def pack_rank(self, case: PackingCase, lengths: list[int]) -> list[list[int]]:
        # slime's data module imports megatron-core, which does not use Triton if its version is this old.
        vars(import_module("triton"))["__version__"] = "0"
        module = import_module("slime.backends.megatron_utils.data")
        why = "the case gives Megatron's parallel sizes"
        self.patch(module, "mpu", _parallel_state(case), why=why)
        self.patch(import_module("megatron.core.utils"), "get_model_config", lambda chunk: chunk.config, why=why)
        chunk = SimpleNamespace(config=SimpleNamespace(microbatch_group_size_per_vp_stage=case.group_size))
        args = SimpleNamespace(
            use_dynamic_batch_size=case.token_cap is not None,
            max_tokens_per_gpu=case.token_cap,
            micro_batch_size=case.micro_batch_size or 1,
            global_batch_size=case.rollouts_per_step,
        )
        shard = {"total_lengths": lengths, "sample_indices": list(range(len(lengths)))}
        stages, counts = module.get_data_iterator(args, [chunk] * case.virtual_pipeline, shard)
        return [stages[0].get_next(["sample_indices"])["sample_indices"] for _ in range(sum(counts))]
