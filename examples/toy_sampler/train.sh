#!/usr/bin/env bash
accelerate launch --num_processes 8 --use_deepspeed train.py --model stabilityai/stable-diffusion-3.5-medium \
  --prompt-file "$DATA/prompts.txt" --prompts 32 --samples 2 --steps 3 --precision bf16
