"""Implements the `packing` contract, which deals samples of different lengths to steps, ranks and micro-batches."""

import logging

from trainconform.contract.cases.samples import PackingCase
from trainconform.contract.data import PlannedStep

logger = logging.getLogger(__name__)
Bins = list[list[int]]


def pack(case: PackingCase) -> list[PlannedStep]:
    samples_of: dict[int, list[int]] = {rollout: [] for rollout in case.rollout_ids}
    for sample, rollout in enumerate(case.rollout_ids):
        samples_of[rollout].append(sample)
    rollouts, size = list(samples_of.values()), case.rollouts_per_step
    if len(rollouts) < size:
        raise ValueError(f"{len(rollouts)} rollouts fill no step of {size}; lower the rollouts a step")
    return [_pack_step(case, step, rollouts[step * size : (step + 1) * size]) for step in range(len(rollouts) // size)]


def _pack_step(case: PackingCase, step: int, rollouts: Bins) -> PlannedStep:
    """Plans one optimizer step. `rollouts` lists each rollout's samples, and a bin lists those of one micro-batch.

    The number of bins is made a multiple of `align`, so that every rank gets as many and a virtual pipeline gets whole
    groups. A rank with fewer would leave the others waiting in a collective.
    """
    align = case.ranks
    if case.virtual_pipeline > 1:
        align *= case.group_size
    samples = [sample for rollout in rollouts for sample in rollout]
    if case.token_cap is None:
        bins, kept = _chunks(samples, case.micro_batch_size or 1, step, align), len(rollouts)
    else:
        bins = _first_fit(samples, case.lengths, case.token_cap * case.context_parallel)
        kept = _drop_trailing(bins, rollouts, step, align)
        _split_to_align(bins, align)
    return PlannedStep([bins[rank :: case.ranks] for rank in range(case.ranks)], kept)


def _chunks(samples: list[int], size: int, step: int, align: int) -> Bins:
    """Cuts the samples into bins of a fixed size, and refuses if their number is no multiple of `align`."""
    bins = [samples[start : start + size] for start in range(0, len(samples), size)]
    if len(bins) % align:
        raise ValueError(
            f"step {step}: {len(samples)} samples make {len(bins)} micro-batches, which is no multiple "
            f"of {align}; change the micro-batch size or the rollouts a step"
        )
    return bins


def _first_fit(samples: list[int], lengths: tuple[int, ...], cap: int) -> Bins:
    """Puts each sample into the first bin that stays within `cap` tokens. A longer sample gets a bin to itself."""
    bins: Bins = []
    loads: list[int] = []
    for sample in samples:
        chosen = next((index for index, load in enumerate(loads) if load + lengths[sample] <= cap), len(bins))
        if chosen == len(bins):
            bins.append([])
            loads.append(0)
        bins[chosen].append(sample)
        loads[chosen] += lengths[sample]
    return bins


def _drop_trailing(bins: Bins, rollouts: Bins, step: int, align: int) -> int:
    """Takes whole rollouts out of `bins`, last first, until splitting can align them. Returns how many stay."""
    # `bin_of` maps each sample to the bin that holds it.
    bin_of = {sample: samples for samples in bins for sample in samples}
    kept, count = len(rollouts), len(bin_of)
    # The right side is the number of bins, rounded up to a multiple of `align`. Each of them needs a sample.
    while count < len(bins) + -len(bins) % align:
        if kept == 1:
            raise ValueError(
                f"step {step}: neither its {len(bin_of)} samples nor fewer whole rollouts can fill a multiple "
                f"of {align} micro-batches; raise the token cap or the rollouts a step, or use fewer ranks"
            )
        kept -= 1
        for sample in rollouts[kept]:
            bin_of[sample].remove(sample)
        count -= len(rollouts[kept])
        while not bins[-1]:
            bins.pop()
    if kept < len(rollouts):
        logger.warning("step %d keeps %d of %d rollouts, to align the ranks", step, kept, len(rollouts))
    return kept


def _split_to_align(bins: Bins, align: int) -> None:
    """Halves the bin with the most samples, again and again, until the bins number a multiple of `align`."""
    while len(bins) % align:
        fullest = max(bins, key=len)
        half = len(fullest) // 2
        bins.append(fullest[half:])
        del fullest[half:]
