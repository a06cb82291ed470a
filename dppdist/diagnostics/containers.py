"""Fits as ArviZ holds them, in memory and on disk, on both of its lines."""

import datetime
import decimal
import json
import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

# Raise it when older code would misread a fit. Every earlier format must stay readable.
FORMAT = 1
_FORMAT_KEY = "dppdist_format"
_JSON_KEY = "dppdist_json"
_ARVIZ_GROUPS = {"posterior", "posterior_predictive", "prior", "prior_predictive", "observed_data"}


def to_arviz(groups: Mapping[str, Any], attrs: Mapping[Any, Any] | None = None) -> Any:
    """ArviZ's container for these xarray Datasets: InferenceData on 0.23, a DataTree on 1.x.

    >>> import xarray as xr
    >>> fit = to_arviz({"posterior": xr.Dataset({"a": (("chain", "draw"), [[1.0, 3.0]])})})
    >>> float(fit.posterior["a"].mean())
    2.0
    """
    import arviz as az
    import xarray as xr

    attrs = {**(attrs or {}), _FORMAT_KEY: FORMAT}
    if az.__version__.startswith("0."):
        return az.InferenceData(attrs=attrs, **groups)
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})


def is_fit(value: Any) -> bool:
    return hasattr(value, "groups") and hasattr(value, "to_netcdf")


def groups_of(fit: Any) -> dict[str, "xr.Dataset"]:
    """The inverse of `to_arviz`, for either kind of container. Nothing is copied.

    >>> import xarray as xr
    >>> list(groups_of(to_arviz({"posterior": xr.Dataset({"a": 1.0})})))
    ['posterior']
    """
    if not is_fit(fit):
        raise ValueError(
            f"fit must be an ArviZ InferenceData or DataTree, but is a {type(fit).__name__}. "
            "For a NumPyro MCMC object, pass arviz.from_numpyro(mcmc)."
        )
    _check_format(fit.attrs, "This fit")
    if callable(fit.groups):
        return {name: fit[name] for name in fit.groups()}
    return {name[1:]: fit[name].to_dataset() for name in fit.groups if name != "/"}


def _check_format(attrs: Mapping[Any, Any], subject: str) -> None:
    if attrs.get(_FORMAT_KEY, FORMAT) > FORMAT:
        raise ValueError(
            f"{subject} has format {attrs[_FORMAT_KEY]}, and this dppdist reads up to format "
            f"{FORMAT}. Upgrade dppdist."
        )


def _label_types() -> dict[str, tuple[type, Callable[..., Any], Callable[..., Any]]]:
    """Names that JSON lacks: the type, the parts of one, and how to build it from them."""
    import pandas as pd

    return {
        # A datetime is also a date, and so comes first.
        "time": (datetime.datetime, lambda x: [x.isoformat()], pd.Timestamp),
        "date": (datetime.date, lambda x: [x.isoformat()], datetime.date.fromisoformat),
        "period": (pd.Period, lambda x: [x.start_time, x.freqstr], pd.Period),
        "interval": (pd.Interval, lambda x: [x.left, x.right, x.closed], pd.Interval),
        "decimal": (decimal.Decimal, lambda x: [str(x)], decimal.Decimal),
        "uuid": (uuid.UUID, lambda x: [str(x)], uuid.UUID),
        "bytes": (bytes, lambda x: [x.hex()], bytes.fromhex),
    }


def _to_json(label: Any) -> Any:
    if isinstance(label, np.generic):
        return label.item()
    for name, (kind, parts, _) in _label_types().items():
        if isinstance(label, kind):
            return {_JSON_KEY: [name, *parts(label)]}
    raise TypeError(f"the name {label!r} is not a string, a number, a date or a tuple of them")


def _from_json(label: Any) -> Any:
    if isinstance(label, dict) and list(label) == [_JSON_KEY]:
        name, *parts = _from_json(label[_JSON_KEY])
        return _label_types()[name][2](*parts)
    return tuple(map(_from_json, label)) if isinstance(label, list) else label


def _storable(group: "xr.Dataset") -> "xr.Dataset":
    """netCDF has no type for mixed names, such as 85123 beside "85123A", so they go as JSON."""
    group = group.drop_encoding()
    for name, variable in list(group.variables.items()):
        if isinstance(variable.dtype, np.dtype) and variable.dtype != object:
            continue
        # NumPy would drop the time zone of an index.
        values = group.indexes[name].astype(object) if name in group.indexes else variable
        labels, attrs = list(np.asarray(values, object).flat), dict(variable.attrs)
        if not all(isinstance(label, str) for label in labels):
            labels = [json.dumps(label, default=_to_json) for label in labels]
            attrs[_JSON_KEY] = 1
        group[name] = variable.dims, np.array(labels, str).reshape(variable.shape), attrs
    return group


def _restored(group: "xr.Dataset") -> "xr.Dataset":
    for name, variable in list(group.variables.items()):
        attrs = dict(variable.attrs)
        if attrs.pop(_JSON_KEY, 0):
            labels = (_from_json(json.loads(label)) for label in variable.values.flat)
            group[name] = variable.dims, np.fromiter(labels, object).reshape(variable.shape), attrs
    return group


def _encoding(group: "xr.Dataset") -> dict[Any, dict[str, Any]]:
    """Checksums for all numbers. Masks shrink a lot, whereas draws would only cost time."""
    return {
        name: {"fletcher32": True} | ({} if v.dtype.kind == "f" else {"zlib": True, "complevel": 1})
        for name, v in group.variables.items()
        if v.dtype.kind in "biuf" and v.ndim and v.size
    }


def _write(groups: Mapping[str, "xr.Dataset"], attrs: Mapping[str, Any], path: Path) -> None:
    import xarray as xr

    xr.Dataset(attrs={**attrs, _FORMAT_KEY: FORMAT}).to_netcdf(path, engine="h5netcdf")
    for name, group in groups.items():
        group = _storable(group)
        group.to_netcdf(path, mode="a", group=name, engine="h5netcdf", encoding=_encoding(group))
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def save_fit(fit: Any, path: str | os.PathLike[str]) -> None:
    """Write a fit as ArviZ's netCDF. If that fails, an earlier file at ``path`` stays whole.

    >>> import tempfile, xarray as xr
    >>> fit = to_arviz({"posterior": xr.Dataset({"a": 1.0})})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_fit(fit, f"{folder}/fit.nc")
    ...     float(load_fit(f"{folder}/fit.nc").posterior["a"])
    1.0
    """
    groups, target = groups_of(fit), Path(path).expanduser().resolve()
    if not _ARVIZ_GROUPS & set(groups):
        raise ValueError(f"fit has no draws and no observed data. Its groups are {list(groups)}.")
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"Cannot write {path}: it must name a file in a folder that exists.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        _write(groups, fit.attrs, partial)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except TypeError as error:
        raise ValueError(f"The fit holds something that netCDF cannot store: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def load_fit(path: str | os.PathLike[str]) -> Any:
    """Read into memory what `save_fit` or ArviZ wrote, under either ArviZ line.

    >>> load_fit(__file__)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: ...containers.py is damaged, or is not a netCDF file ...
    """
    import xarray as xr

    # A file object, so that a missing file has Python's usual error and nothing stays open.
    with Path(path).expanduser().open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf") as tree:
                tree.load()
        except (OSError, KeyError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged, or is not a netCDF file of a fit. Restore it from a copy, or "
                f"fit again and write it with save_fit. The reader said: {error}"
            ) from error
    _check_format(tree.attrs, str(path))
    groups = {name: _restored(group) for name, group in groups_of(tree).items()}
    if not _ARVIZ_GROUPS & set(groups):
        raise ValueError(
            f"{path} is a netCDF file but not a fit: it has none of ArviZ's groups, such as "
            "posterior. Open it with xarray."
        )
    return to_arviz(groups, tree.attrs)
