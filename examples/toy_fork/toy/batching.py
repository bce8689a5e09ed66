import logging

import ray  # Heavy, and never used on the data path: the adapter asks for a stand-in.

logger = logging.getLogger(__name__)


@ray.remote
def deal(pairs, table, world_size):
    """Deal the pairs to the ranks like cards."""
    if not 0 < world_size <= len(pairs):
        raise ValueError(f"cannot deal {len(pairs)} pairs to {world_size} ranks")
    if extra := len(pairs) % world_size:
        logger.warning("leaving out the last %d pairs", extra)
    kept = pairs[: len(pairs) - extra]
    return [{"pairs": kept[rank::world_size], **table} for rank in range(world_size)]


def micro_batches(step, step_size, size):
    """Returns the (start, stop) of each micro-batch of one optimizer step."""
    end = (step + 1) * step_size
    return [(start, min(start + size, end)) for start in range(step * step_size, end, size)]
