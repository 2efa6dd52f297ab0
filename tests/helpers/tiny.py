"""The self-test's tiny backbones, a tiny SmolVLM, and small data."""

import json
import struct

import numpy as np
import torch
import transformers as hf

from pixelvl.selftest.tiny_models import (  # noqa: F401
    CHATML,
    COLOURS,
    LAYERS,
    create_colour_rows,
    create_image,
    create_text_config,
    create_tokenizer,
    save_llm,
    save_tower,
)

SMOLVLM_STYLE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{% if m.content is string %} {{ m.content }}{% else %}{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def save_vlm(directory):
    torch.manual_seed(0)
    tile_tokens = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special_tokens = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>", *tile_tokens]
    special_tokens.append("<|reserved_special_token_0|>")
    tokenizer = create_tokenizer(SMOLVLM_STYLE, special_tokens, eos="<end_of_utterance>")
    config = hf.Idefics3Config(
        vision_config={**LAYERS, "image_size": 64, "patch_size": 8},
        text_config=create_text_config("llama", tokenizer),
        scale_factor=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    hf.Idefics3ForConditionalGeneration(config).save_pretrained(directory)
    image_processor = hf.Idefics3ImageProcessor(size={"longest_edge": 192}, max_image_size={"longest_edge": 64})
    hf.Idefics3Processor(image_processor, tokenizer, image_seq_len=4, chat_template=SMOLVLM_STYLE).save_pretrained(
        directory
    )
    return directory


def create_flat_patches(colours):
    return torch.tensor(list(colours), dtype=torch.uint8)[:, None, None].expand(-1, 32, 32, 3).contiguous()


def create_frames(count, seed=0):
    return [create_image(48, 32, seed + index) for index in range(count)]


def write_video(path, count, rotation=0):
    """Write `count` frames. Each has the gray value `10 * index` and a white left edge."""
    import av  # optional, so that the other tests run without it

    with av.open(path, "w") as container:
        stream = container.add_stream("libvpx" if path.suffix == ".webm" else "libx264", rate=10)
        stream.width, stream.height = 64, 32
        for index in range(count):
            pixels = np.full((32, 64, 3), 10 * index, dtype=np.uint8)
            pixels[:, :8] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    if rotation:  # replace the identity matrix in the MP4's track header with a 90-degree clockwise rotation
        assert rotation == -90
        identity, rotated = (
            struct.pack(">5i", *(value << 16 for value in matrix)) for matrix in ((1, 0, 0, 0, 1), (0, 1, 0, -1, 0))
        )
        before, header, rest = path.read_bytes().partition(b"tkhd")
        path.write_bytes(before + header + rest.replace(identity, rotated, 1))
    return path


def create_conversation(question="What colour is it?", images=(), answer=None, videos=()):
    parts = [{"type": kind, kind: item} for kind, items in (("image", images), ("video", videos)) for item in items]
    parts.append({"type": "text", "text": question})
    reply = [] if answer is None else [{"role": "assistant", "content": [{"type": "text", "text": answer}]}]
    return [{"role": "user", "content": parts}, *reply]


def encode_conversations(processor, conversations, prompt=True, **kwargs):
    return processor.apply_chat_template(
        conversations,
        add_generation_prompt=prompt,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, **kwargs},
    )


def write_rows(file, rows):
    lines = []
    for index, row in enumerate(rows):
        names = [f"{file.stem}-{index}-{number}.png" for number in range(len(row["images"]))]
        for name, image in zip(names, row["images"], strict=True):
            image.save(file.parent / name)
        lines.append(json.dumps({**row, "images": names}))
    file.write_text("\n".join(lines) + "\n")
    return file


def generate_answer(model, processor, question, images=(), max_new_tokens=64):
    inputs = encode_conversations(processor, [create_conversation(question, images)]).to(model.device)
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
