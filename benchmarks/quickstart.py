"""The quickstart as a user runs it: a new process, with imports and compilation on the clock."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from .timing import Row

LIMIT_SECONDS = 60


def run() -> Iterator[Row]:
    command = [sys.executable, "-m", "dppdist.examples.quickstart"]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        output = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    fits = re.findall(r"largest R-hat ([\d.]+), (\d+) divergences", output.stdout)
    r_hat, divergences = max(float(fit[0]) for fit in fits), sum(int(fit[1]) for fit in fits)
    yield {
        "seconds": seconds,
        "r_hat": r_hat,
        "divergences": divergences,
        "met": seconds < LIMIT_SECONDS and r_hat <= 1.01 and divergences == 0,
    }
