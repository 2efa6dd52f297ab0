import av
import numpy as np
import pytest
from PIL import Image

from pixelvl_core.errors import InputError
from pixelvl_core.video.loading import flatten_videos, load_frames
from tiny import create_image, write_video


def get_frame_indices(frames):
    """Recover frame frame's index, which the test videos encode in a pixel value."""
    return [round(frame.getpixel((40, 16))[0] / 10) for frame in frames]


@pytest.mark.parametrize("name", ["my clip é.mp4", "clip.webm"])
def test_load_frames_samples_evenly_from_first_to_last(tmp_path, name):
    path = write_video(tmp_path / name, 21)
    assert get_frame_indices(load_frames(path, 5)) == [0, 5, 10, 15, 20]
    assert get_frame_indices(load_frames(path.read_bytes(), 16, fps=1)) == [0, 10, 20]


def test_load_frames_returns_each_frame_of_short_video_once(tmp_path):
    assert get_frame_indices(load_frames(str(write_video(tmp_path / "short.mp4", 3)), 8)) == [0, 1, 2]


def test_load_frames_applies_rotation_metadata(tmp_path):
    (frame,) = load_frames(write_video(tmp_path / "rotated.mp4", 1, rotation=-90), 8)
    assert frame.size == (32, 64)
    assert frame.getpixel((16, 2))[0] > 200  # a 90-degree clockwise rotation moves the left edge to the top


def test_animated_gif_is_video_and_other_images_are_frames(tmp_path):
    first, *rest = (Image.new("L", (64, 32), 10 * index) for index in range(3))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=100)
    assert get_frame_indices(load_frames(tmp_path / "a.gif", 8)) == [0, 1, 2]
    assert flatten_videos([["a.gif", "b.mp4"], [], [["1.jpg", "2.PNG"]]]) == ["a.gif", "b.mp4", ["1.jpg", "2.PNG"]]


def test_load_frames_error_names_invalid_video(tmp_path):
    content = write_video(tmp_path / "valid.mp4", 20).read_bytes()
    (tmp_path / "half.mp4").write_bytes(content[: len(content) // 2])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile valid.mp4\n")
    for name, message in {"half.mp4": "Cannot read", "list.mp4": "Cannot read", "none.mp4": "does not exist"}.items():
        with pytest.raises(InputError, match=message) as error:
            load_frames(tmp_path / name, 8)
        assert name in str(error.value)
    with pytest.raises(InputError, match="num_frames is 0"):
        load_frames(tmp_path / "valid.mp4", 0)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"g": "12", "bf": "3"}),
        ("a.mkv", "libx264", {"x264-params": "keyint=12:open-gop=1:scenecut=0"}),
        ("a.webm", "libvpx", {"g": "12"}),
        ("a.avi", "mpeg4", {"g": "12", "bf": "2"}),
    ],
)
def test_seeking_matches_sequential_decoding(tmp_path, name, codec, options):
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, rate=25, options=options, width=64, height=32)
        image = np.asarray(create_image(200, 32))
        for shift in range(150):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(image, shift, 1)[:, :64].copy())))
        container.mux(stream.encode())
    with av.open(tmp_path / name) as container:
        all_frames = [frame.to_image() for frame in container.decode(video=0)]
    for count in (1, 2, 7, 40):
        expected = [all_frames[index] for index in np.linspace(0, 149, count).round().astype(int)]
        actual = load_frames(tmp_path / name, count)
        assert [frame.tobytes() for frame in actual] == [frame.tobytes() for frame in expected]
