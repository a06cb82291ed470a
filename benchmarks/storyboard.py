"""The time and the peak memory of a storyboard, for six minutes of video and for an hour."""

import itertools
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from dppdist.models.summarization import read_shots, storyboard

from .timing import Row, in_own_process, peak_mb

RATE, WIDTH, HEIGHT, SCENE_SECONDS = 24, 160, 90, 12


def write_video(
    path: Path, pictures: Iterable[np.ndarray], codec: str = "mpeg4", **options: str
) -> Path:
    """Encode RGB pictures at ``RATE`` frames a second. ``options`` go to the container."""
    import av

    with av.open(f"file:{path}", "w", container_options=options) as container:
        stream = container.add_stream(codec, RATE)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.qmax = 10
        for number, picture in enumerate(pictures):
            if number == 0:
                stream.codec_context.height, stream.codec_context.width = picture.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return path


def scene(seed: int, frames: int) -> Iterator[np.ndarray]:
    """Coloured blocks that drift sideways."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(30, 170, 3) + rng.integers(80, size=(HEIGHT // 10, WIDTH // 10, 3))
    picture = blocks.astype(np.uint8).repeat(10, 0).repeat(10, 1)
    return (np.roll(picture, shift, 1) for shift in range(frames))


def one_storyboard(path: Path) -> Row:
    read_shots(path)
    reading, start = peak_mb(), time.process_time()
    shots = storyboard(path, 12).shots
    return {
        "frames": shots.frame_count,
        "decoded_mb": shots.frame_count * WIDTH * HEIGHT * 3 / 1e6,
        "shots": len(shots),
        "takes": int(shots.takes[-1] + 1),
        "cpu_s": time.process_time() - start,
        "reading_mb": reading,
        "peak_mb": peak_mb(),
    }


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for minutes in (6, 60):
            scenes = (scene(i, SCENE_SECONDS * RATE) for i in range(60 * minutes // SCENE_SECONDS))
            path = write_video(Path(folder) / "film.mp4", itertools.chain.from_iterable(scenes))
            yield {"minutes": minutes, **in_own_process(one_storyboard, path)}


def headline(rows: list[Row]) -> dict[str, float]:
    return {f"{key}_growth": rows[-1][key] - rows[0][key] for key in ("reading_mb", "peak_mb")}
