"""The frames of a local video file, as a stream. Only this module knows PyAV."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

VideoPath = str | os.PathLike[str]

THUMBNAIL = {"width": 32, "height": 18, "format": "rgb24", "interpolation": "AREA"}
SLACK_SECONDS = 0.5  # by which a whole file may fall short of its stated duration
RESTART_SECONDS = 1.0  # a clock that falls by more has started again, as in joined recordings


class Bookmark(NamedTuple):
    """What it takes to find a frame again."""

    number: int
    pts: int | None
    checksum: int


class Frame(NamedTuple):
    number: int
    time: float
    end: float
    thumbnail: np.ndarray
    decoded: Any
    pixel_aspect: float

    def bookmark(self) -> Bookmark:
        return Bookmark(self.number, self.decoded.pts, _checksum(self.thumbnail))

    def picture(self) -> np.ndarray:
        return _picture(self.decoded, self.pixel_aspect)


def read_frames(path: VideoPath) -> Iterator[Frame]:
    """Every frame in turn, with times that start at 0 and never fall."""
    with _opened(path) as (container, stream):
        shrink, aspect = _shrinker(), _pixel_aspect(stream)
        step = 1 / float(stream.guessed_rate or 25)
        # AVI stores no presentation times, and FFmpeg's guesses are out of order.
        clock = "dts" if container.format.name == "avi" else "pts"
        time, offset, number = -step, None, -1
        for number, decoded in enumerate(_decode_whole(path, container, stream)):
            if (ticks := getattr(decoded, clock)) is None:  # as in a raw stream
                time += step
            else:
                stamp = float(ticks * stream.time_base)
                if offset is None or stamp + offset < time - RESTART_SECONDS:
                    offset = time + step - stamp
                time = max(stamp + offset, time)
            yield Frame(number, time, time + step, shrink(decoded), decoded, aspect)
    if number < 0:
        raise ValueError(f"{path} has a video stream with no frames. It may be truncated.")


def read_pictures(path: VideoPath, marks: Sequence[Bookmark], size: int) -> list[np.ndarray]:
    """The frames at rising bookmarks, at most ``size`` pixels on their longer side."""
    with _opened(path) as (container, stream):
        aspect, pictures = _pixel_aspect(stream), []
        for mark in marks:
            if (decoded := _seek(container, stream, mark)) is None:
                break
            pictures.append(_picture(decoded, aspect, size))
    missing = {mark.number for mark in marks[len(pictures) :]}
    if missing:
        for frame in read_frames(path):
            if frame.number in missing:
                pictures.append(_picture(frame.decoded, aspect, size))
            if len(pictures) == len(marks):
                return pictures
        raise ValueError(f"{path} has changed since its shots were read. Read them again.")
    return pictures


def _av() -> Any:
    try:
        import av
    except ImportError as error:
        raise ImportError("Reading video needs PyAV: pip install 'dppdist[video]'") from error
    return av


@contextmanager
def _opened(path: VideoPath) -> Iterator[tuple[Any, Any]]:
    av, file = _av(), Path(path).expanduser()
    if not file.is_file():
        if "://" in str(path):
            raise ValueError(f"{path} is a URL. Only local files are read, so download it first.")
        raise FileNotFoundError(f"There is no video file at {path}.")
    try:
        # The prefix keeps a name with a colon from being taken for a protocol. The list also binds
        # whatever the file refers to, as a playlist does.
        local = {"protocol_whitelist": "file"}
        with av.open(f"file:{file.resolve()}", container_options=local) as container:
            yield container, _video_stream(path, container)
    except PermissionError:
        raise
    except av.FFmpegError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a video (FFmpeg says: {error.strerror}). "
            "Copy or encode it again."
        ) from error


def _video_stream(path: VideoPath, container: Any) -> Any:
    cover_art = _av().stream.Disposition.attached_pic
    streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
    # FFmpeg would show a text file as a film of a terminal.
    if not streams or container.format.name == "tty":
        holds = "only audio" if container.streams.audio else "no pictures"
        raise ValueError(f"{path} has no video stream: it holds {holds}. Pass a video file.")
    if streams[0].codec_context is None:
        raise ValueError(f"PyAV has no decoder for the video in {path}. Convert it to H.264.")
    streams[0].codec_context.thread_type = "AUTO"
    return streams[0]


def _decode_whole(path: VideoPath, container: Any, stream: Any) -> Iterator[Any]:
    """FFmpeg ends quietly where a file is cut off, so compare that with what the header says."""
    reached, longest_gap, cut_off, started = 0.0, 0.0, False, False
    for packet in container.demux():  # all streams, because the sound may outlast the pictures
        if packet.size:
            cut_off = packet.is_corrupt
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end = float((stamp + (packet.duration or 0)) * packet.time_base)
            if reached and not packet.duration:  # then the last frame's length is unknown too
                longest_gap = max(longest_gap, end - reached)
            reached = max(reached, end)
        if packet.stream is stream:
            started |= packet.is_keyframe
            yield from _decode(packet, started)
    stated = _stated_seconds(container, stream)
    if cut_off or 0 < reached < stated - longest_gap - min(SLACK_SECONDS, 0.1 * stated):
        of = f" of {stated:.1f} s" if stated > reached else ""
        raise ValueError(
            f"{path} is truncated: it breaks off at {reached:.1f} s{of}. Copy it again, or keep "
            "what there is with `ffmpeg -i IN -c copy OUT`."
        )


def _decode(packet: Any, started: bool) -> list[Any]:
    try:
        return packet.decode()
    except _av().InvalidDataError:
        if started:
            raise
        return []  # a recorded broadcast begins between two key frames


def _stated_seconds(container: Any, stream: Any) -> float:
    if container.format.name == "avi":  # whose duration FFmpeg scales to the size of the file
        return float(stream.frames * stream.time_base)
    if container.format.name == "mpegvideo":  # whose duration is a guess from the bit rate
        return 0.0
    return (container.duration or 0) / 1e6


def _seek(container: Any, stream: Any, mark: Bookmark) -> Any:
    """The marked frame, or None: in some formats a seek fails, overshoots or garbles frames."""
    if mark.pts is None:
        return None
    try:
        container.seek(mark.pts, stream=stream)
        frames = container.decode(stream)
        found = next((one for one in frames if one.pts is None or one.pts >= mark.pts), None)
    except _av().FFmpegError:
        return None
    return found if found is not None and _checksum(_shrinker()(found)) == mark.checksum else None


def _shrinker() -> Any:
    scaler = _av().video.reformatter.VideoReformatter()  # one for all frames: it is slow to set up
    return lambda decoded: scaler.reformat(decoded, **THUMBNAIL).to_ndarray().astype(np.int16)


def _checksum(thumbnail: np.ndarray) -> int:
    return zlib.crc32(thumbnail.tobytes())


def _pixel_aspect(stream: Any) -> float:
    return float(stream.sample_aspect_ratio or 1)


def _picture(decoded: Any, pixel_aspect: float, size: float = np.inf) -> np.ndarray:
    """RGB as a player shows it: with square pixels, and upright."""
    sides = np.array([decoded.width * pixel_aspect, decoded.height])
    width, height = (max(round(side), 1) for side in sides * min(1, size / sides.max()))
    rgb = decoded.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
    return np.rot90(rgb, round(decoded.rotation / 90)).copy()
