"""Runs commands on a simulated GPU without a network: python simulated_gpu.py TOOLS_DIRECTORY COMMANDS

COMMANDS is a JSON list of argument lists. The last line of output is JSON with the project's lines that synchronized
with the device in a training step, the background threads that used the device in training, and the resolved hosts.
"""

import io
import json
import sys
import threading
import traceback
from base64 import b64encode
from collections import Counter

sys.path.insert(0, sys.argv[1])
import pretend_cuda

# isort: split
import torch
import torch.utils._device
import uvicorn
from fastapi.testclient import TestClient
from transformers import Trainer

import tiny
from pixelvl.cli.main import main
from pixelvl.training import model_setup
from pixelvl.training.trainer_mixin import PixelTrainerMixin

PROJECT_PACKAGES = ("pixelvl", "pixelvl_core", "modeling_uvu", "modeling_haplovl", "tokenization_pixel")
DISPATCH_MODULES = ("torch", "pretend_cuda", "__main__")
# Logging, saving and evaluation may synchronize.
SYNCHRONIZING_FUNCTIONS = {"_maybe_log_save_evaluate", "on_train_end", "prepare_batches"}
sync_counts, thread_counts, hosts = Counter(), Counter(), []
is_training = threading.Event()


class SyncRecorder(Counter):
    """Replaces the simulator's counter, and attributes each synchronization to its caller."""

    def __setitem__(self, *_):
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        function_names = {frame.f_code.co_name for frame in frames}
        caller = next(frame for frame in frames if not frame.f_globals["__name__"].startswith(DISPATCH_MODULES))
        module = caller.f_globals["__name__"]
        is_in_step = "_run_epoch" in function_names and function_names.isdisjoint(SYNCHRONIZING_FUNCTIONS)
        if is_in_step and module.startswith(PROJECT_PACKAGES):
            sync_counts[f"{module}:{caller.f_lineno}"] += 1


class SimulatedGenerator(torch.Generator):
    """Replaces `torch.Generator`, which needs a driver for a CUDA device."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_cuda = torch.device(device).type == "cuda"
        return generator


def run_operation(operation, args, kwargs, run=pretend_cuda.run):
    """The simulator rejects every generator, so a CUDA generator's state is swapped into the default one."""
    generator = kwargs.get("generator")
    if not getattr(generator, "is_cuda", False):
        return run(operation, args, kwargs)
    default_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    result = run(operation, args, kwargs | {"generator": None})
    generator.set_state(torch.get_rng_state())
    torch.set_rng_state(default_state)
    return result


def run_and_record_thread(operation, args, kwargs):
    result = run_operation(operation, args, kwargs)
    thread = threading.current_thread()
    is_background = thread is not threading.main_thread()
    if is_background and is_training.is_set() and any(isinstance(value, pretend_cuda.Gpu) for value in (result, *args)):
        thread_counts[f"{thread.name}: {operation}"] += 1
    return result


def check_and_train(self, *args, train=PixelTrainerMixin.train, **kwargs):
    assert self.args.device.type == "cuda" and self.args.dataloader_pin_memory
    assert {parameter.dtype for parameter in self.model.parameters() if parameter.requires_grad} == {torch.float32}
    is_training.set()
    try:
        return train(self, *args, **kwargs)
    finally:
        is_training.clear()


def serve_one_request(server, sockets):
    """Replaces `uvicorn.Server.run`, which serves until Ctrl-C."""
    buffer = io.BytesIO()
    tiny.create_image().save(buffer, "png")
    url = f"data:image/png;base64,{b64encode(buffer.getvalue()).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    body = {"messages": messages, "max_tokens": 3, "temperature": 1, "seed": 0}
    with TestClient(server.config.app, "http://127.0.0.1") as client:
        assert client.post("/v1/chat/completions", json=body).json()["usage"]["completion_tokens"]


def load_with_quantization_flag(*args, quantization_config=None, load=model_setup.load_model, **kwargs):
    """bitsandbytes' tensors cannot be simulated, but the flag makes TRL treat the model as quantized."""
    model = load(*args, **kwargs)
    model.is_loaded_in_4bit = quantization_config is not None
    return model


def create_tensor(data, *, device=None, create=torch.tensor, **kwargs):
    """Extends `torch.tensor` to lists of simulated scalars."""
    if isinstance(data, list) and any(isinstance(item, pretend_cuda.Gpu) for item in data):
        return create([item.item() for item in data], **kwargs).to(device)
    return create(data, device=device, **kwargs)


def copy_tensor(tensor, memo):
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return torch.nn.Parameter(copy, copy.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy


def block_network(event, args):
    if event == "socket.getaddrinfo" and args[0] not in ("127.0.0.1", "localhost"):
        hosts.append(args[0])
        raise OSError("no network")


assert hasattr(Trainer, "_run_epoch")
uvicorn.Server.run = serve_one_request
model_setup.load_model = load_with_quantization_flag
PixelTrainerMixin.train = check_and_train
torch.utils._device._device_constructors()  # caches the original `torch.tensor`
torch.tensor = create_tensor
torch.Generator = SimulatedGenerator
pretend_cuda.Gpu.__deepcopy__ = copy_tensor
sys.addaudithook(block_network)
pretend_cuda.install()
pretend_cuda.SYNCS = SyncRecorder()
pretend_cuda.run = run_and_record_thread
for arguments in json.loads(sys.argv[2]):
    assert main(arguments) == 0, arguments
sys.stdout.write("\n" + json.dumps({"syncs": sync_counts, "threads": thread_counts, "hosts": hosts}))
