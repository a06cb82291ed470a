"""``greedy_map``: size the search, run it for each member of a batch, and name a failure."""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from .._numerics.batching import member, position
from .._numerics.sets import distinct_rows
from .._numerics.tracing import compiled, eagerly, is_concrete
from .._numerics.wide import Wide
from ..kernels import checks
from ..kernels.structure import Structure
from ..selection.greedy import Verdict
from ..selection.search import FAILED, Outcome, Plan, greedy_map
from .supports import namespace

if TYPE_CHECKING:
    from .gdpp import GDPP

MAX_ENTRIES = checks.MAX_DENSE**2  # of the factor that a search builds: its width times N
_RUNGS = (32, 128, 512, 2048, 8192)
_TRACED_RUNGS = (64, 512)  # fewer, since each is compiled


@compiled
def _search(
    law: tuple[Structure, Wide],
    jobs: tuple[Array, Array | None] | None,
    rows: Array | None,
    *,
    table: tuple[int, ...],
    plan: Plan,
) -> Outcome:
    """The outcome for each of the ``rows``, which index the jobs. A job is a cell of the table of
    parameters and its given items. Without jobs, the table has one cell."""

    # Vectorized, every member would take each branch, and as many steps as the slowest.
    @sequential_vmap
    def solve(law: tuple[Structure, Wide], job: tuple[Any, Array | None]) -> Outcome:
        kernel, weights = member(law, position(job[0], table))
        return greedy_map(kernel, weights.log(), job[1], plan)

    law = lax.stop_gradient(law)
    if jobs is None:
        return jax.tree.map(lambda x: x.reshape(table + x.shape), solve(law, (0, None)))
    assert rows is not None
    items, report = lax.map(lambda job: solve(law, job), jobs)
    return Outcome(jnp.where(rows[..., None] < 0, FAILED, items[rows]), report[rows])


def _jobs(d: "GDPP", given: Any, table: tuple[int, ...]) -> tuple[Any, Any]:
    """The distinct searches, and for each row of the result its search, or -1 for a bad index."""
    count = math.prod(table)
    if given is None and d._rows.cells is None and count == 1:
        return None, None
    cells = d._rows.owners(table, table)
    if given is None and not is_concrete(cells) and count < cells.size:
        return (np.arange(count), None), cells
    xp = namespace(cells, given)
    shape = np.broadcast_shapes(cells.shape, () if given is None else given.shape[:-1])
    cells = xp.broadcast_to(cells, shape).ravel()
    if given is not None:
        width = given.shape[-1]
        given = xp.broadcast_to(given, (*shape, width)).reshape(len(cells), width)
    jobs, rows = (xp.maximum(cells, 0), given), np.arange(len(cells))
    if xp is np:
        first, rows = distinct_rows(np.column_stack(jax.tree.leaves(jobs)))
        jobs = jax.tree.map(lambda part: part[first], jobs)
    return jobs, xp.where(cells < 0, -1, rows).reshape(shape)


def _plan(d: "GDPP", swaps: bool, window: int | None, concrete: bool) -> Plan:
    num_items, largest = d.event_shape[0], max(d.max_size, 1)
    if window is not None:
        window = checks.as_count(window, "window", least=1)
        if swaps:
            raise ValueError(
                "swaps and window cannot be used together: swaps improve a set, and a window "
                "ranks a feed. Pass one of them."
            )
    if window is not None and window < largest - 1:
        _require_room(window, num_items)
        return Plan((largest,), window, False)
    _require_room(d._min_size, num_items)
    top = min(largest, max(MAX_ENTRIES // num_items, 1))
    rungs = _RUNGS if concrete else _TRACED_RUNGS
    return Plan((*(rung for rung in rungs if d._min_size <= rung < top / 2), top), None, swaps)


def _require_room(width: int, num_items: int) -> None:
    if width * num_items > MAX_ENTRIES:
        raise ValueError(
            f"greedy_map would hold {width:,} picks against {num_items:,} items, and the limit is "
            f"{MAX_ENTRIES:,} for the product. Use a smaller size or max_size, a short window, or "
            "fewer candidates through kernel.restrict."
        )


def _refusal(d: "GDPP", verdict: int, count: int) -> ValueError:
    if verdict == Verdict.INVALID:
        return ValueError(
            "The kernel has entries that are NaN or infinite, or is not symmetric, or is "
            "indefinite. kernels.nearest_psd(matrix) clips the negative eigenvalues."
        )
    if verdict == Verdict.GIVEN:
        return ValueError(
            f"The included items cannot occur together: after {count} of them, the next is not "
            "available or depends on those. Include fewer, or use kernel.with_ridge(eps)."
        )
    weighted = np.asarray(d._weights.mantissa).reshape(-1, d.max_size + 1) > 0
    larger = np.flatnonzero(weighted.any(0)[count + 1 :]) + count + 1
    if len(larger) == 0:
        return ValueError(
            f"No set of at least {count} items has a size that is possible. Include fewer items, "
            "give weight to a larger size, or use kernel.with_ridge(eps)."
        )
    return _rank_refusal(int(larger[0]), f"the kernel's numerical rank is {count}")


def _rank_refusal(size: int, cause: str) -> ValueError:
    return ValueError(
        f"Cannot pick k = {size} items: {cause}, so rounding would decide the picks. Use "
        "kernel.with_ridge(eps), with an eps well above the kernel's rounding error, or a "
        "smaller size."
    )


def _require_normalizer(d: "GDPP", items: Array) -> None:
    """Just below the rank, ``log_prob`` loses the normalizer before it loses the best sets."""
    if d._ground._affordable:
        with eagerly():
            lost = np.asarray(d.indexed(items.shape[-1]).log_prob(items)) == -np.inf
        if lost.any():
            size = int((np.asarray(items)[lost] >= 0).sum(-1).max())
            raise _rank_refusal(size, "that is too near the kernel's numerical rank")


def greedy_items(d: "GDPP", given: Array | None, *, swaps: bool, window: int | None) -> Array:
    """int32 items of shape (*batch_shape, W) in the order of picking, padded with -1.

    The ``given`` items (..., w), padded with -1, come first and stay. A search that fails raises,
    or under tracing fills its row with -2.
    """
    law, table = (d._ground, d._unnormalized()), d._table_shape
    if given is not None:
        given = namespace(given).asarray(given, int)
    jobs, rows = _jobs(d, given, table)
    concrete = is_concrete(law, jobs, rows)
    plan = _plan(d, bool(swaps), window, concrete)
    if not concrete:
        return _search(law, jobs, rows, table=table, plan=plan).items
    for width in plan.widths:
        items, report = _search(law, jobs, rows, table=table, plan=plan._replace(widths=(width,)))
        verdicts, counts, doubtful = np.asarray(report).reshape(-1, 3).T.tolist()
        worst = max(verdicts, default=Verdict.DONE)
        if worst > Verdict.FULL:
            raise _refusal(d, worst, counts[verdicts.index(worst)])
        if worst == Verdict.DONE:
            if any(doubtful) and given is None and plan.window is None:
                _require_normalizer(d, items)
            return items
    _require_room(width + 1, d.event_shape[0])
    raise AssertionError("A search with room for max_size cannot be full.")
