"""Input that exceeds a documented limit is rejected before it is decoded, in a process with capped memory."""

import sys

import av
import numpy as np
import pytest

from isolated_environment import run_script

SCRIPT = """
import resource, struct, sys, zlib
import psutil
from pixelvl.data.conversations import to_conversation
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_for_inference
from pixelvl_core.errors import InputError

model, processor = load_for_inference(sys.argv[1], device="cpu")
chat, text = Chat(model, processor, num_frames=5000, max_new_tokens=1), "word " * 10_000_000
chat.ask("Hi")
header = b"IHDR" + struct.pack(">2I5B", 12_000, 12_000, 8, 2, 0, 0, 0)
oversized_png = b"\\x89PNG\\r\\n\\x1a\\n\\0\\0\\0\\r" + header
oversized_png += struct.pack(">I", zlib.crc32(header)) + b"\\0\\0\\0\\0IDAT"
missing = ["never opened.png"] * 1025
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (400 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(psutil.Process().cpu_times()[:2])) + 60,) * 2)
for attempt in (
    lambda: chat.ask("Hi", [oversized_png]),
    lambda: chat.ask("Hi", videos=["long.mp4"]),
    lambda: processor(text="<video>", videos=["long.mp4"], do_sample_frames=False),
    lambda: chat.ask("Hi", missing),
    lambda: processor(text="<image>" * 1025, images=missing),
    lambda: to_conversation({"question": "Hi", "answer": "Hi", "images": missing}),
    lambda: chat.ask(text),
    lambda: processor(text=text),
    lambda: to_conversation({"question": text, "answer": "Hi"}),
):
    try:
        attempt()
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")
@pytest.mark.slow
def test_input_over_limit_is_rejected(haplo_dir, tmp_path):
    with av.open(tmp_path / "long.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=640, height=480)
        frame = av.VideoFrame.from_ndarray(np.zeros((720, 640), np.uint8), "yuv420p")
        for frame.pts in range(1025):
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    lines = run_script(sys.executable, SCRIPT, haplo_dir, cwd=tmp_path).splitlines()
    causes = ["over 120,000,000 pixels", *["1,025 frames"] * 2, *["1,025 images"] * 3, *["limit is 4,000,000"] * 3]
    assert [cause in line for cause, line in zip(causes, lines, strict=True)] == [True] * 9, lines
