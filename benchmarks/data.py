"""Where the data sets are that may not be shipped: the folder that DPPDIST_DATA names."""

import os
from pathlib import Path


def data_folder() -> Path:
    """The folder of the data sets. It need not exist."""
    return Path(os.environ.get("DPPDIST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def data_file(name: str, advice: str | None = None) -> Path:
    """The file ``name`` in that folder. If it is missing, exit and print ``advice``."""
    path = data_folder() / name
    if not path.exists():
        raise SystemExit(f"{path} is missing.\n\n{advice or __doc__}")
    return path
