#!/usr/bin/env bash
# Times whole commands on one thread: speed.sh DATA_DIRECTORY OUTPUT_DIRECTORY
# DATA_DIRECTORY comes from make_data.py. Compare the sums of `user` and `sys`.
set -euo pipefail
data=$1 output=$2 scripts=$(dirname "$0") model=HuggingFaceTB/SmolVLM-256M-Instruct
export OMP_NUM_THREADS=1
options=(--model "$model" --no-image-splitting --bf16 false --save_strategy no)

time python "$scripts/stock_trl.py" dpo "$model" "$data/dpo_speed.jsonl" "$output/trl-dpo"
time python -m pixelvl train dpo "${options[@]}" --data "$data/dpo_speed.jsonl" --out "$output/dpo"
time python "$scripts/stock_trl.py" grpo "$model" "$data/grpo_speed.jsonl" "$output/trl-grpo"
time python -m pixelvl train grpo "${options[@]}" --data "$data/grpo_speed.jsonl" --out "$output/grpo" \
    --reward "$scripts/rewards.py:score_word_overlap" --max_completion_length 16
