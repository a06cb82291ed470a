"""A storyboard on the features of a pretrained image model, ResNet-18.

    pip install av huggingface_hub safetensors
    python -m dppdist.examples.pretrained_storyboard walk.mp4 12

The first run downloads 47 MB of weights. The network is short enough to write in JAX, which saves
installing PyTorch. Any function from an RGB array to a vector can take its place.
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from dppdist.models.summarization import storyboard

MODEL = "timm/resnet18.a1_in1k"
MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)  # of ImageNet

Weights = dict[str, jax.Array]


@jax.jit
def resnet18(weights: Weights, image: jax.Array) -> jax.Array:
    """The 512 pooled features of a normalized (height, width, 3) image (He et al., 2016)."""

    def layer(x: jax.Array, convolution: str, norm: str, stride: int = 1) -> jax.Array:
        kernel = weights[f"{convolution}.weight"]
        pad = kernel.shape[-1] // 2
        x = jax.lax.conv_general_dilated(x, kernel, (stride, stride), [(pad, pad)] * 2)
        mean, variance, scale, shift = (
            weights[f"{norm}.{name}"][:, None, None]
            for name in ("running_mean", "running_var", "weight", "bias")
        )
        return (x - mean) / jnp.sqrt(variance + 1e-5) * scale + shift

    x = jax.nn.relu(layer(image.transpose(2, 0, 1)[None], "conv1", "bn1", 2))
    padding = ((0, 0), (0, 0), (1, 1), (1, 1))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        halves = f"{block}.downsample.0.weight" in weights
        y = jax.nn.relu(layer(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1))
        if halves:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = jax.nn.relu(x + layer(y, f"{block}.conv2", f"{block}.bn2"))
    return x.mean((0, 2, 3))


def normalized(picture: np.ndarray) -> np.ndarray:
    small = Image.fromarray(picture).resize((224, 224), Image.Resampling.BICUBIC)
    return (np.asarray(small, np.float32) / 255 - MEAN) / STD


def pretrained_features() -> Callable[[np.ndarray], np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = jax.device_put(load_file(hf_hub_download(MODEL, "model.safetensors")))

    def features(picture: np.ndarray) -> np.ndarray:
        vector = np.asarray(resnet18(weights, normalized(picture)))
        return vector / np.linalg.norm(vector)

    return features


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="A storyboard on ResNet-18's features.")
    parser.add_argument("video")
    parser.add_argument("length", type=int)
    parser.add_argument("--output", default="storyboard.jpg", help="where the contact sheet goes")
    options = parser.parse_args(arguments)
    board = storyboard(options.video, options.length, features=pretrained_features())
    board.contact_sheet().save(options.output)
    print(*board.timestamps, f"Saved {options.output}.", sep="\n")


if __name__ == "__main__":
    main()
