"""Parallel validation, its cache, streams and held-out rows."""

import json
import random
from functools import partial
from itertools import islice

import datasets
import pytest
import torch

import tiny
from pixelvl.data import checked_rows, screening, streams, workers
from pixelvl.data.media import MediaFinder
from pixelvl.data.mixture import Mixture
from pixelvl.data.row_errors import RowError
from pixelvl.data.row_sizes import RowReader
from pixelvl.data.rows import Rows
from pixelvl.data.screening import RowValidator
from pixelvl.data.sources import open_rows, open_stream
from pixelvl.data.streams import ShardSpec
from pixelvl.evaluation.run import evaluate_data
from pixelvl.loading import load_processor
from pixelvl.training import train
from row_formatting import build_messages
from runs import PLAIN_SGD, QUIET, load_weights, train_on_two_ranks


@pytest.fixture
def shared_images(tmp_path):
    """30 rows about 10 images."""
    for seed in range(10):
        tiny.create_image(64 + seed, 64, seed).save(tmp_path / f"{seed}.jpg")
    rows = [{"image": f"{n % 10}.jpg", "question": f"Q{n}", "answer": "red"} for n in range(30)]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return file


def test_multiprocess_validation_matches_single_thread(monkeypatch, shared_images, processor):
    (shared_images.parent / "3.jpg").write_bytes((shared_images.parent / "3.jpg").read_bytes()[:-200])
    expected = RowValidator(RowReader(processor), workers=1).validate_source(open_rows(shared_images))[0]
    assert [index for index, result in enumerate(expected) if isinstance(result, RowError)] == [3, 13, 23]
    monkeypatch.setattr(workers, "_MIN_ITEMS_FOR_PROCESSES", 1)
    assert RowValidator(RowReader(processor), workers=2).validate_source(open_rows(shared_images))[0] == expected


def test_cache_revalidates_only_changed_rows(monkeypatch, tmp_path, shared_images, processor):
    monkeypatch.setattr(screening, "_MIN_ROWS_TO_CACHE", 1)
    monkeypatch.setattr(checked_rows, "cached_assets_path", lambda *_: tmp_path)
    checked, measure_row = [], RowReader.measure_row
    monkeypatch.setattr(RowReader, "measure_row", lambda *args: checked.append(args) or measure_row(*args))

    def validate_rows():
        checked.clear()
        return RowValidator(RowReader(processor)).validate_source(open_rows(shared_images))[0], len(checked)

    first, count = validate_rows()
    assert count == 30 and validate_rows() == (first, 0)
    tiny.create_image(200, 200).save(tmp_path / "0.jpg")
    changed, count = validate_rows()
    assert count == 3 and changed[0].tokens > first[0].tokens and changed[1] == first[1]
    processor.image_processor.max_image_tokens = 4
    assert validate_rows()[1] == 30
    shared_images.write_text(shared_images.read_text().replace("red", "blue"))
    assert validate_rows()[1] == 30


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_ROWS", 12)
    for shard in range(4):
        rows = [{"question": f"{shard * 25 + n}", "answer": "A"} for n in range(25)]
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / f"shards/{shard}.parquet", batch_size=5)
    return tmp_path / "shards"


def build_mixture(source, share=None):
    return Mixture([partial(RowValidator(RowReader(None)).iterate_usable_blocks, open_stream(source))], share=share)


def read_numbers(packs, count):
    return [int(pack[0]["messages"][0]["content"][0]["text"]) for pack in islice(packs, count)]


@pytest.mark.parametrize("ranks", [2, 5])
def test_ranks_partition_stream(shards, ranks):
    numbers_by_rank = [
        read_numbers(build_mixture(shards, ShardSpec(rank, ranks)).iterate_packs(0), 100 // ranks)
        for rank in range(ranks)
    ]
    assert sorted(number for rank_numbers in numbers_by_rank for number in rank_numbers) == [*range(100)]


@pytest.mark.parametrize("skipped_count", [30, 99, 140])
def test_stream_resumes_without_rereading_earlier_blocks(monkeypatch, shards, skipped_count):
    expected = read_numbers(build_mixture(shards).iterate_packs(0), skipped_count + 20)[skipped_count:]
    read_numbers((first := build_mixture(shards)).iterate_packs(0), skipped_count + 3)
    (second := build_mixture(shards)).stream_states[0].extend(json.loads(json.dumps([*first.stream_states[0]])))
    checked, measure_row = [], RowReader.measure_row
    monkeypatch.setattr(RowReader, "measure_row", lambda *args: checked.append(args) or measure_row(*args))
    assert read_numbers(second.iterate_packs(0, skipped_count), 20) == expected and len(checked) <= 20 + 2 * 12


@pytest.mark.slow
def test_two_ranks_resume_a_stream_exactly(tmp_path, shards, uvu_dir):
    run = {"model": uvu_dir, "data": shards, "streaming": True, "max_steps": 4, **PLAIN_SGD}
    run |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    train_on_two_ranks(["-m", "pixelvl"], "sft", run | {"output_dir": tmp_path / "a"})
    resumed = {"output_dir": tmp_path / "b", "resume_from_checkpoint": tmp_path / "a/checkpoint-2"}
    train_on_two_ranks(["-m", "pixelvl"], "sft", run | resumed)
    torch.testing.assert_close(load_weights(tmp_path / "b"), load_weights(tmp_path / "a"), atol=0, rtol=0)


def test_eval_fraction_splits_by_image_and_saves_rows(tmp_path, shared_images, uvu_dir):
    (tmp_path / "1.jpg").write_bytes((tmp_path / "0.jpg").read_bytes())
    for seed in range(3):
        output_directory = tmp_path / f"run-{seed}"
        options = {"eval_fraction": 0.4, "max_steps": 1, "seed": seed, **QUIET}
        assert "eval_loss" in train("sft", model=uvu_dir, data=shared_images, output_dir=output_directory, **options)
        held_out_rows = [json.loads(line) for line in (output_directory / "held_out.jsonl").read_text().splitlines()]
        indices = {int(row["source"].rpartition(" ")[2]) - 1 for row in held_out_rows}
        images = {max(index % 10, 1) for index in indices}
        assert indices == {index for index in range(30) if max(index % 10, 1) in images} and len(indices) == 12
    assert (
        evaluate_data(uvu_dir, output_directory / "held_out.jsonl", tmp_path / "scores", max_new_tokens=1)["rows"] == 12
    )


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3", "llava"])
def test_token_bound_is_upper_bound_and_keeps_fitting_rows(stock_dir, kind):
    processor, rng = load_processor(stock_dir(kind)), random.Random(0)
    texts = ["".join(rng.choices("ab \n.猫😀", k=rng.randint(1, 60))) + "x" for _ in range(120)]
    rows = [
        {"messages": build_messages(*texts[n : n + 2 + n % 2 * 2]), "images": [tiny.create_image()] * (n % 3)}
        for n in range(100)
    ]
    exact = RowValidator(RowReader(processor)).validate_source(source := Rows(rows, "rows", MediaFinder()))[0]
    limit = sorted(result.tokens for result in exact)[70]
    usable = RowValidator(RowReader(processor), limit, 1, needs_lengths=False).select_usable(source)
    assert usable.indices == [index for index, result in enumerate(exact) if result.tokens <= limit]
    margins = [size.tokens - exact[index].tokens for index, size in zip(usable.indices, usable.sizes, strict=True)]
    assert min(margins) >= 0 < max(margins)
