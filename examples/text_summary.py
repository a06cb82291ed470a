"""An extractive summary: sentences that are central to a text, and do not repeat one another.

    pip install huggingface_hub onnxruntime "tokenizers>=1"
    python -m dppdist.examples.text_summary [article.txt] [--length 4] [--query "the battery"]

The first run downloads a sentence encoder of 90 MB. Without a file, it sums up made-up reviews.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dppdist import KDPP, kernels

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
RELEVANCE = 4.0  # log det L_S is this times the total relevance, plus the log-volume of the set

REVIEWS = """
The battery of this e-reader lasts for weeks. I charge the reader about once a month. Battery life
is excellent, even with the light on. One charge got me through a long holiday.

The screen is sharp and easy to read in sunlight. Text on the display looks like printed paper. I
can read on the beach without any glare.

Turning pages is slow. The menus lag, and the store takes ages to load. The software feels sluggish.

It costs too much for what it does. The price is high next to other e-readers. Mine came on Monday.
"""

Encoder = Callable[[list[str]], np.ndarray]


def sentence_encoder() -> Encoder:
    """A function from sentences to their embeddings, the means of their tokens' states."""
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    session = InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def embed(sentence: str) -> np.ndarray:
        tokens = tokenizer.encode(sentence)
        ids = np.array(tokens.ids, np.int64)[np.array(tokens.attention_mask) > 0][None, :MAX_TOKENS]
        inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        return session.run(None, inputs)[0][0].mean(0)

    return lambda sentences: np.array([embed(sentence) for sentence in sentences])


def split_sentences(text: str) -> list[str]:
    """Split at blank lines and after . ! or ?, and keep each sentence once."""
    sentences = (" ".join(part.split()) for part in re.split(r"(?<=[.!?])\s+|\n\s*\n", text))
    return list(dict.fromkeys(sentence for sentence in sentences if re.search(r"\w", sentence)))


def summarize(text: str, length: int, encode: Encoder, query: str | None = None) -> list[str]:
    """``length`` sentences in the order of the text, near its mean or near the query."""
    sentences = split_sentences(text)
    if not 1 <= length <= len(sentences):
        raise ValueError(f"length is {length}, but the text has {len(sentences)} sentences.")
    embeddings = encode(sentences)
    embeddings = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    focus = encode([query])[0] if query else embeddings.mean(0)
    relevance = embeddings @ focus / np.linalg.norm(focus)
    kernel = kernels.LowRank(embeddings).with_ridge(1e-6)  # the ridge makes any length possible
    chosen = KDPP(kernel.with_quality(np.exp(RELEVANCE * relevance / 2)), length).greedy_map()
    return [sentences[i] for i in np.flatnonzero(chosen)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="An extractive summary of an English text.")
    parser.add_argument("file", nargs="?", type=Path, help="a text file in UTF-8")
    parser.add_argument("--length", type=int, default=4, help="the number of sentences")
    parser.add_argument("--query", help="what the summary should be about")
    options = parser.parse_args(arguments)
    text = options.file.read_text(encoding="utf-8-sig") if options.file else REVIEWS
    print(*summarize(text, options.length, sentence_encoder(), options.query), sep="\n")


if __name__ == "__main__":
    main()
