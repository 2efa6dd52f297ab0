"""Runs the command line with Accelerate's FSDP2 path, and so torch's `fully_shard`, on CPUs.

On a CPU, Accelerate would silently use DDP, so this script overrides its `distributed_type`.
"""

import os
import sys

from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor

from pixelvl.cli.main import main
from pixelvl.training import PixelSFTTrainer

original_init, original_training_step = AcceleratorState.__init__, PixelSFTTrainer.training_step
DEFAULT_SETTINGS = {
    "fsdp_version": 2,
    "auto_wrap_policy": "transformer_based_wrap",
    "state_dict_type": "FULL_STATE_DICT",
}
# A launcher's settings, which are in the environment, take precedence.
plugin = FullyShardedDataParallelPlugin(**{} if "FSDP_VERSION" in os.environ else DEFAULT_SETTINGS)


def initialize_sharded_state(self, *args, **kwargs):
    original_init(self, *args, **kwargs)
    if self.distributed_type == DistributedType.MULTI_CPU:
        self.distributed_type = DistributedType.FSDP
        self.fsdp_plugin = plugin


def run_checked_step(self, model, *args, **kwargs):
    weight = next(self.vlm.family.get_language_model(self.vlm.transformers_model).layers[0].mlp.parameters())
    assert isinstance(weight, DTensor) and 2 * weight.to_local().numel() == weight.numel()
    loss = original_training_step(self, model, *args, **kwargs)
    assert not weight.requires_grad or isinstance(weight.grad, DTensor)  # also during gradient accumulation
    return loss


AcceleratorState.__init__, PixelSFTTrainer.training_step = initialize_sharded_state, run_checked_step
sys.exit(main())
