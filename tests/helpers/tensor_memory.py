"""Measures the peak size of live CPU tensors, as `torch.cuda.max_memory_allocated` does on a GPU."""

import weakref
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pixelvl.training import train


def estimate_and_measure_memory(recipe, **options):
    """Return the estimated and the peak GB of four steps with a GPU's settings: checkpointing and one tower call."""
    options = {"activation_checkpointing": True, "tower_cache_gb": 0, "max_steps": 4, "save_strategy": "no"} | options
    estimate = train(recipe, dry_run=True, use_cpu=True, **options)["estimated_gb_a_rank"]["total"]
    with mock.patch("pixelvl.models.tower_cache._CPU_BATCH_ELEMENTS", 1 << 40), TensorMemory() as memory:
        train(recipe, use_cpu=True, **options)
    return estimate, memory.peak_bytes / 1e9


class TensorMemory(TorchDispatchMode):
    """Counts each storage that an operation of this thread reads or writes. `peak_bytes` excludes the first step."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live_bytes, self.peak_bytes, self.has_stepped = {}, 0, 0, False

    def __enter__(self):
        self.hook = register_optimizer_step_post_hook(lambda *_: setattr(self, "has_stepped", True))
        return super().__enter__()

    def __exit__(self, *exception):
        self.hook.remove()
        return super().__exit__(*exception)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves((args, result)):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu and not tensor.is_mkldnn:
                self._track_storage(tensor.untyped_storage())
        if self.has_stepped:
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _track_storage(self, storage):
        if (key := id(storage)) not in self.sizes:
            self.sizes[key] = storage.nbytes()
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._release_storage, key)

    def _release_storage(self, key):
        self.live_bytes -= self.sizes.pop(key)
