"""Connects the toy trainer to the suite. In this folder, run `trainconform run --adapter toy_adapter.py:Toy`."""

from trainconform import Adapter, Payload, policies


class Toy(Adapter):
    name = "toy"
    contracts = ("split", "schedule")
    policies = (policies.Split(layout="strided"),)
    stand_ins = ("ray",)

    def split(self, payload, ranks):
        from toy.batching import deal

        shards = deal(list(payload.pairs), {"t": payload.timesteps, "sigma": payload.sigmas}, ranks)
        return [Payload(shard["pairs"], shard["t"], shard["sigma"]) for shard in shards]

    def schedule(self, pairs_per_step, steps, micro_batch_size):
        from toy.batching import micro_batches

        plan = (micro_batches(step, pairs_per_step, micro_batch_size) for step in range(steps))
        return [[range(start, stop) for start, stop in step] for step in plan]
