"""Builds rows, and formats conversations as strings that a test can compare."""

import io
import json
import tarfile
from functools import partial
from pathlib import Path

from pixelvl.data.columns import Columns
from pixelvl.data.parsing import RowParser
from pixelvl.data.sources import ReadOptions, open_rows


def build_messages(*contents, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[index % 2], content), strict=True)) for index, content in enumerate(contents)]


build_llava_messages = partial(build_messages, keys=("from", "value"), roles=("human", "gpt"))


def format_conversation(conversation):
    """Return one line, with [files], {reasoning}, and a ~ before a message that is context only."""
    messages = []
    for message in conversation:
        prefix = "~" if message.get("weight") == 0 else ""
        reasoning = f"{{{message['reasoning_content']}}}" if "reasoning_content" in message else ""
        parts = [part["text"] if "text" in part else _format_media(part[part["type"]]) for part in message["content"]]
        messages.append(f"{prefix}{message['role'][0]}:{reasoning}{''.join(parts)}")
    return " | ".join(messages)


def _format_media(item):
    if isinstance(item, list):
        return f"[{''.join(map(_format_media, item))}]"
    return f"[{item}]" if isinstance(item, Path) else "[bytes]"


def format_row(row, columns=None, prompt=None):
    return format_conversation(RowParser(columns=Columns.parse(columns), prompt=prompt).parse(row).messages)


def read_examples(source, splits=("train",), **options):
    rows = open_rows(source, splits, options=ReadOptions(**options))
    return [rows.parser.parse(row) for row in rows.rows]


def format_source(source, splits=("train",), **options):
    return [format_conversation(example.messages) for example in read_examples(source, splits, **options)]


def write_jsonl(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def write_tar(file, members):
    with tarfile.open(file, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file
