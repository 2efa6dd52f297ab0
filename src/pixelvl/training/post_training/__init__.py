"""What DPO and GRPO share: options, data loading, and scoring several completions of one prompt."""
