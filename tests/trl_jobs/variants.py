"""Defines subclasses of TRL's trainer, each with one change."""

from unittest.mock import patch

import torch
from transformers import TrainerCallback
from trl import GRPOTrainer


class _Changing(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self.change(batch)
        return batch


class EndTokenMasked(_Changing):
    def change(self, batch):
        batch["completion_mask"] = batch["completion_mask"] * (
            batch["completion_ids"] != self.processing_class.eos_token_id
        )


class PaddingAttended(_Changing):
    def change(self, batch):
        batch["prompt_mask"] = torch.ones_like(batch["prompt_mask"])


class AdvantagesRolled(_Changing):
    def change(self, batch):
        batch["advantages"] = batch["advantages"].roll(1)


class Doubled(_Changing):
    def change(self, batch):
        batch["advantages"] = 2 * batch["advantages"]


class MaxForMin(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        with patch.object(torch, "min", torch.max):
            return super()._compute_loss(model, inputs)


class MeanByMicroBatch(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        micro_batches = self.accelerator.num_processes * self.args.steps_per_generation
        tokens = inputs["completion_mask"].sum() * micro_batches
        return super()._compute_loss(model, inputs | {"num_items_in_batch": tokens})


class SoftByMicroBatch(GRPOTrainer):
    """Uses TRL's soft clip, but averages over the tokens of each micro-batch in place of those of each sample."""

    def _compute_loss(self, model, inputs):
        lengths = inputs["completion_mask"].sum(1).float()
        return super()._compute_loss(model, inputs | {"advantages": inputs["advantages"] * lengths / lengths.mean()})


class MedianBaseline(_Changing):
    def _calculate_rewards(self, *args, **kwargs):
        self.rewards = super()._calculate_rewards(*args, **kwargs)
        return self.rewards

    def change(self, batch):
        groups = self.rewards.sum(1).view(-1, self.num_generations)
        advantages = (groups - groups.median(1, keepdim=True).values) / (groups.std(1, keepdim=True) + 1e-4)
        batch["advantages"] = advantages.view(self.accelerator.num_processes, -1)[self.accelerator.process_index]


class OwnLoss(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        mask, ids = inputs["completion_mask"], torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        logits = model(ids, attention_mask=torch.cat([inputs["prompt_mask"], mask], 1)).logits
        log_probs = logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[:, -mask.shape[1] :, 0]
        return -(log_probs * inputs["advantages"][:, None] * mask).sum() / mask.numel()


class PromptCut(GRPOTrainer):
    """Cuts the last two tokens off the longest prompts only."""

    def _tokenize_prompts(self, prompts):
        ids, *rest = super()._tokenize_prompts(prompts)
        return [
            row[:-2] if "+ 1 + 1 + 1" in str(prompt) else row for row, prompt in zip(ids, prompts, strict=True)
        ], *rest


class SameSeed(GRPOTrainer):
    def _generate(self, *args, **kwargs):
        torch.manual_seed(0)
        return super()._generate(*args, **kwargs)


class OtherTemperature(GRPOTrainer):
    def _generate(self, *args, **kwargs):
        self.generation_config.temperature = 0.5
        return super()._generate(*args, **kwargs)


class ColumnsReversed(GRPOTrainer):
    def _calculate_rewards(self, inputs, *args, **kwargs):
        return super()._calculate_rewards(inputs[::-1], *args, **kwargs)


class EncodedAgain(GRPOTrainer):
    def _generate_single_turn(self, *args, **kwargs):
        completions, *rest = super()._generate_single_turn(*args, **kwargs)
        texts = self.processing_class.batch_decode(completions)
        return self.processing_class(texts, add_special_tokens=False)["input_ids"], *rest


class ToolOutputTrained(_Changing):
    def change(self, batch):
        del batch["tool_mask"]


class ImagesDropped(_Changing):
    def change(self, batch):
        del batch["pixel_values"]


class ReferenceFollows(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        self.ref_model.load_state_dict(self.model.state_dict())
        return super()._generate_and_score_completions(inputs)


class GradientCleared(GRPOTrainer):
    def training_step(self, model, *args, **kwargs):
        model.zero_grad()
        return super().training_step(model, *args, **kwargs)


class SamplesWithoutAdapter(GRPOTrainer):
    def _generate(self, *args, **kwargs):
        with self.model.disable_adapter():
            return super()._generate(*args, **kwargs)


class NeverSyncs(GRPOTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.vllm_generation.sync_weights = lambda: None


class SyncsNoHead(GRPOTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        engine = self.vllm_generation.llm.llm_engine.model_executor.driver_worker.model_runner.model
        load = engine.load_weights
        engine.load_weights = lambda weights: load([pair for pair in weights if "lm_head" not in pair[0]])


class WeightsUnbounded(GRPOTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.vllm_importance_sampling_clip_max = None


class OptimizerForgotten(GRPOTrainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.optimizer.state.clear()


class OneRankWaits(_Changing):
    def change(self, batch):
        if self.accelerator.is_main_process:
            self.accelerator.gather(batch["advantages"])


class EvaluatesFirst(GRPOTrainer):
    def train(self):
        self.evaluate()
        return super().train()


class RowByRow(GRPOTrainer):
    """Saves memory by giving the model one row of a micro-batch at a time."""

    def _get_per_token_logps_and_entropies(self, model, ids, mask, logits_to_keep, batch_size=None, **kwargs):
        return super()._get_per_token_logps_and_entropies(model, ids, mask, logits_to_keep, 1, **kwargs)


class ForwardsTwice(GRPOTrainer):
    """Averages two forwards of each micro-batch."""

    def _compute_loss(self, model, inputs):
        return (super()._compute_loss(model, inputs) + super()._compute_loss(model, inputs)) / 2


class SparesMaskedBatches(GRPOTrainer):
    """Averages two forwards of a micro-batch only if it has a token to train. The second issues no collective."""

    def _get_per_token_logps_and_entropies(self, model, ids, mask, logits_to_keep, *args, **kwargs):
        score = super()._get_per_token_logps_and_entropies
        log_probs, *others = score(model, ids, mask, logits_to_keep, *args, **kwargs)
        if mask[:, -logits_to_keep:].any():
            again, *_ = score(self.accelerator.unwrap_model(model), ids, mask, logits_to_keep, *args, **kwargs)
            log_probs = (log_probs + again) / 2
        return log_probs, *others


class DummyForward(GRPOTrainer):
    """Adds a forward without a sample or a gradient, as a job does to keep its ranks in step."""

    def _compute_loss(self, model, inputs):
        ones = torch.ones_like(inputs["prompt_ids"][:1, :3])
        dummy, *_ = self._get_per_token_logps_and_entropies(model, ones, ones, 1)
        return super()._compute_loss(model, inputs) + 0 * dummy.sum()


class ShowsSamples(GRPOTrainer):
    """After each step it answers its training prompts greedily, which is no rollout."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.add_callback(_Showing())


class _Showing(TrainerCallback):
    def on_step_end(self, args, state, control, model, processing_class, train_dataloader, **kwargs):
        for row in train_dataloader.dataset if state.is_world_process_zero else ():
            asked = processing_class.apply_chat_template(row["prompt"], return_tensors="pt", return_dict=True)
            model.generate(**asked, max_new_tokens=8, do_sample=False)
