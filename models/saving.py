"""A trained model in one file: a header in JSON and named arrays, on ArviZ's netCDF."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from dppdist.diagnostics import load_fit, save_fit, to_arviz

# Raise it when older code would misread a model. Every earlier format must stay readable.
FORMAT = 1


def _digest(text: bytes, values: np.ndarray) -> bytes:
    return hashlib.sha256(text + values.astype("<f8").tobytes()).digest()


def save_model(
    path: str | os.PathLike[str], header: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    """Write atomically. The arrays are stored as float64.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_model(f"{folder}/model.nc", {"kind": "line"}, {"slope": [2.0]})
    ...     load_model(f"{folder}/model.nc")
    ({'kind': 'line'}, {'slope': array([2.])})
    """
    import xarray as xr

    shapes = {name: np.shape(array) for name, array in arrays.items()}
    text = json.dumps({"format": FORMAT, "header": header, "shapes": shapes}).encode()
    values = np.concatenate([np.ravel(array) for array in arrays.values()], dtype=float)
    group = xr.Dataset(
        {
            "model_values": (("chain", "draw", "value"), values[None, None]),
            "model_header": ("header_byte", np.frombuffer(text, np.uint8)),
            "model_digest": ("digest_byte", np.frombuffer(_digest(text, values), np.uint8)),
        }
    )
    save_fit(to_arviz({"posterior": group}), path)


def load_model(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays that `save_model` wrote."""
    try:
        group = getattr(load_fit(path), "posterior", {})
    except ValueError as error:
        if error.__cause__ is None:  # the file was read, and the message says what it is
            raise
        raise ValueError(
            f"{path} is damaged, or is not a saved model. Restore it from a copy, or train the "
            "model and save it again."
        ) from error.__cause__
    names = "model_header", "model_digest", "model_values"
    if not all(name in group for name in names):
        raise ValueError(f"{path} is a fit, but not a saved model. Open it with load_fit.")
    header, digest, values = (group[name].values.ravel() for name in names)
    if _digest(header.tobytes(), values) != digest.tobytes():
        raise ValueError(f"{path} is damaged: its checksum is wrong. Restore it from a copy.")
    content = json.loads(header.tobytes())
    if content["format"] > FORMAT:
        raise ValueError(
            f"{path} holds a model of format {content['format']}, and this dppdist reads up to "
            f"format {FORMAT}. Upgrade dppdist."
        )
    shapes = content["shapes"]
    parts = np.split(values, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    pairs = zip(shapes.items(), parts, strict=True)
    return content["header"], {name: part.reshape(shape) for (name, shape), part in pairs}
