#!/usr/bin/env bash
# The reference trainer as a team would launch it. The suite reads this file, and never runs it.
set -euo pipefail

OBJECTIVE=(--clip-range 1e-4 --advantage-limit 5 --kl-beta 0.04 --max-grad-norm 1)
LORA=(--lora-rank 8 --lora-alpha 16 --lora-targets to_q to_v add_k_proj)

torchrun --nproc-per-node "${GPUS:-8}" -m trainconform.reference.trainer.main \
  --model Qwen/Qwen-Image --precision bf16 \
  --prompt-file "$DATA/prompts.txt" --engine "${ENGINE:-my_cluster.serving:Engine}" \
  --rollouts 1000 --prompts 32 --group-size 16 --steps 2 --micro-batch-size 4 \
  --denoising-steps 10 --sde-steps 1 2 --noise-level 1.2 --guidance-scale 4 \
  --learning-rate 3e-4 --weight-decay 1e-4 "${OBJECTIVE[@]}" "${LORA[@]}" \
  --save "runs/$(date +%F)" --save-every 50 "$@"
