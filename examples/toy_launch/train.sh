#!/usr/bin/env bash
python train.py --model stabilityai/stable-diffusion-3.5-medium --prompt-file "$DATA/prompts.txt" \
  --prompts 32 --samples "${SAMPLES:-2}" --steps 2 --lr 1e-5 --log-dir "logs/$(date +%F)"
