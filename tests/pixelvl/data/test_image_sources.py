import json
import shutil
import zipfile

import datasets
import numpy as np
import pytest

import tiny
from pixelvl.data.image_sources import open_images
from pixelvl_core.errors import InputError
from tokenization_pixel.fitting.images.decoding import ImageDecoder

IMAGES = [tiny.create_image(64, 48, seed) for seed in range(5)]
EXPECTED = sorted(image.tobytes() for image in IMAGES)


def decode_source(source, **options):
    """The pixels of the readable images, and the messages about the others."""
    with ImageDecoder(0) as decoder:
        results = [pixels for _, pixels in decoder.decode(open_images(source, **options))]
    pixels = sorted(result.tobytes() for result in results if isinstance(result, np.ndarray))
    return pixels, [str(result) for result in results if isinstance(result, InputError)]


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")


@pytest.fixture
def dataset():
    return datasets.Dataset.from_dict({"label": range(5), "photo": IMAGES, "mask": IMAGES[:1] * 5})


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.slow
def test_every_dataset_type_gives_equal_images(tmp_path, dataset, streaming):
    dataset.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=dataset.select([0]), test=dataset).save_to_disk(tmp_path / "splits")
    dataset.to_parquet(tmp_path / "one [1].parquet")
    repository = tmp_path / "repository"  # laid out as on the Hub
    (repository / "data").mkdir(parents=True)
    for shard in range(2):
        dataset.shard(2, shard).to_parquet(repository / "data" / f"train-0000{shard}-of-00002.parquet")
    tiny.create_image(8, 8).save(repository / "banner.png")
    for source in (
        tmp_path / "saved",
        tmp_path / "one [1].parquet",
        repository,
        dataset,
        dataset.to_iterable_dataset(2),
    ):
        assert decode_source(source, streaming=streaming) == (EXPECTED, []), source
    assert decode_source(tmp_path / "splits", split="test", streaming=streaming) == (EXPECTED, [])
    assert decode_source(repository, column="mask", streaming=streaming) == ([IMAGES[0].tobytes()], [])


def test_streamed_zip_archive_gives_images(tmp_path):
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for index, image in enumerate(IMAGES):
            with archive.open(f"{index}.png", "w") as file:
                image.save(file, "png")
    stream = datasets.load_dataset("imagefolder", data_files=str(tmp_path / "images.zip"), streaming=True)["train"]
    assert decode_source(stream) == (EXPECTED, [])


def test_chat_rows_give_distinct_images_and_located_errors(tmp_path):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"messages": messages, "images": images} for images in (IMAGES[:3], [], IMAGES[3:])]
    file = tiny.write_rows(tmp_path / "chat.jsonl", rows)
    duplicate_row = {"messages": tiny.create_conversation(images=[str(tmp_path / "chat-0-0.png")])}
    bad = [{"messages": messages, "image": name} for name in ("gone.png", "http://127.0.0.1:9/a.png")]
    file.write_text(file.read_text() + "".join(json.dumps(row) + "\n" for row in (duplicate_row, *bad)))
    pixels, errors = decode_source(file)
    assert pixels == EXPECTED
    missing_error, url = sorted(errors)
    assert "line 5" in missing_error and "gone.png" in missing_error and "line 6" in url and "is a URL" in url


def test_sparse_image_column_resolves_relative_paths(tmp_path):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"images": [image]} for image in IMAGES])
    datasets.Dataset.from_json(str(file)).to_parquet(tmp_path / "rows.parquet")
    file.write_text(file.read_text() + '{"text": "Hello"}\n' * 50)
    assert (
        decode_source(file, column="images")
        == decode_source(tmp_path / "rows.parquet", streaming=True)
        == (EXPECTED, [])
    )


def test_damaged_stream_shard_error_names_source(tmp_path, dataset):
    (tmp_path / "shards").mkdir()
    dataset.to_parquet(tmp_path / "shards" / "0.parquet")
    (tmp_path / "shards" / "1.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(InputError, match=r"Cannot open .*shards"):
        decode_source(tmp_path / "shards", streaming=True)


def test_image_order_depends_on_seed(dataset):
    orders = [[image.location for image in open_images(dataset, seed=seed)] for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]


def test_image_directory_ignores_other_files(tmp_path, photos_dir):
    expected = decode_source(photos_dir)
    datasets.Dataset.from_dict({"vector": np.random.default_rng(0).random((99, 999))}).to_parquet(
        photos_dir / "a.parquet"
    )
    (photos_dir / "loop").symlink_to(photos_dir)
    (photos_dir / "notes.json").write_text("{}")
    shutil.copy(photos_dir / "notes.json", photos_dir / "._0.PNG")
    assert decode_source(photos_dir) == expected and len(expected[0]) == 4


def test_source_without_images_error_names_option(tmp_path, dataset):
    with pytest.raises(InputError, match=r"image=picture.* It has: label, photo, mask"):
        decode_source(dataset, column="picture")
    with pytest.raises(InputError, match="--column"):
        decode_source(dataset.select_columns("label"))
    datasets.DatasetDict(test=dataset).save_to_disk(tmp_path / "splits")
    with pytest.raises(InputError, match=r"the splits \['test'\], and no train"):
        decode_source(tmp_path / "splits")
