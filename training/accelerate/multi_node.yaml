# FSDP2 over two machines of 8 GPUs, which share the data and the output directory. On each, add
#   --machine_rank N --main_process_ip ADDRESS
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # the trainer selects the blocks
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # checkpoints are then ordinary models
  fsdp_cpu_ram_efficient_loading: false  # true loads on one rank only, and saves CPU memory
