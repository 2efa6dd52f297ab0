# Weights, gradients and optimizer state, sharded over the GPUs of one machine.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # the trainer selects the blocks
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # checkpoints are then ordinary models
  fsdp_cpu_ram_efficient_loading: false  # true loads on one rank only, and saves CPU memory
