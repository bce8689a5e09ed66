"""An adapter for OpenRLHF's dynamic batching, which balances experiences by length and sends them to the actors."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

from trainconform import Adapter, PairId, Payload, policies

_LAUNCHER = "openrlhf/trainer/ray/launcher.py"


class OpenRlhf(Adapter):
    name = "openrlhf"
    contracts = ("split",)
    packages = ("openrlhf",)
    stand_ins = ("ray", "deepspeed", "flash_attn", "openrlhf.models", "pylatexenc")
    policies = (policies.Split(layout="any", remainder="uneven", carries_schedule=False),)

    def split(self, payload: Payload[PairId], ranks: int) -> list[Payload[PairId]]:
        import torch

        module, pairs = import_module("openrlhf.trainer.ppo_utils.experience"), payload.pairs
        experiences = [
            module.Experience(sequences=torch.full((1, pair.length), index), total_length=torch.tensor([pair.length]))
            for index, pair in enumerate(pairs)
        ]
        args = SimpleNamespace(
            actor=SimpleNamespace(num_nodes=1, num_gpus_per_node=ranks),
            ds=SimpleNamespace(ring_attn_size=1, tensor_parallel_size=1),
        )
        buffers: list[list[Any]] = [[] for _ in range(ranks)]
        group = self.load(_LAUNCHER, "RayActorGroup.async_run_method_batch")()
        group._actor_handlers, group.duplicate_actors = [self._actor_handle(buffer) for buffer in buffers], 1
        self.patch(import_module("ray"), "put", lambda value: value, why="there is no object store")
        group.async_run_method_batch(method_name="append", experience=module.balance_experiences(experiences, args))
        return [
            Payload([pairs[int(row[0])] for experience in buffer for row in experience.sequences], None, None)
            for buffer in buffers
        ]

    def _actor_handle(self, buffer: list[Any]) -> SimpleNamespace:
        """Returns a stand-in for the ray handle of an actor that keeps what it is sent in `buffer`."""
        actor = self.load(_LAUNCHER, "BaseModelActor.execute_batch")()
        actor.append = lambda experience: buffer.append(experience)
        # Only rank 0 draws a progress bar.
        actor.strategy = SimpleNamespace(is_rank_0=lambda: False)
        return SimpleNamespace(execute_batch=SimpleNamespace(remote=actor.execute_batch))
