"""Turns an Arrow column into JSON values, with an `Embedded` in the place of each image's bytes."""

import json
import math
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from purestep.base.errors import UserError
from purestep.data.containers.records import Embedded

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


class Place(NamedTuple):
    source: Path
    rows: Sequence[int]  # for each value, the number of its row
    locate: Callable[[int, int, int], str] | None  # from the bytes' address, size and row to a location


def holds_bytes(kind: Any) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return holds_bytes(kind.storage_type)
    if types.is_dictionary(kind):
        return holds_bytes(kind.value_type)
    return kind in _BYTES or any(holds_bytes(kind.field(i).type) for i in range(kind.num_fields))


def plain_values(array: Any, feature: Any, place: Place) -> list[Any]:
    """`feature` is what `datasets` says of the column, or None."""
    kind = array.type
    is_json = isinstance(feature, dict) and feature.get("_type") == "Json"
    if is_json or getattr(kind, "extension_name", None) == "arrow.json":  # as for turns of mixed types
        return [None if text is None else json.loads(text) for text in array.to_pylist()]
    if isinstance(kind, pa.BaseExtensionType):
        return plain_values(array.storage, feature, place)
    if types.is_dictionary(kind):
        indices = array.indices.to_pylist()
        row_of = dict(zip(indices, place.rows, strict=True))
        rows = [row_of.get(index, 0) for index in range(len(array.dictionary))]
        values = plain_values(array.dictionary, feature, place._replace(rows=rows))
        return [None if index is None else values[index] for index in indices]
    if types.is_struct(kind):
        return _structs(array, feature if isinstance(feature, dict) else {}, place)
    if types.is_map(kind):
        array = array.view(pa.list_(kind.field(0)))
        pairs = _lists(array, None, place)
        return [own and {str(key): value for key, value in map(dict.values, own)} for own in pairs]
    if isinstance(kind, _LISTS):
        return _lists(array, feature, place)
    if kind in _BYTES:
        return _images(array, place)
    if types.is_temporal(kind) or types.is_decimal(kind):
        return array.cast(pa.string()).to_pylist()
    values = array.to_pylist()
    if types.is_fixed_size_binary(kind):
        return [value and value.hex() for value in values]
    if types.is_floating(kind):  # pandas writes a missing value as NaN.
        return [None if value is None or math.isnan(value) else float(value) for value in values]
    if types.is_integer(kind) and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        return _class_names(values, feature["names"], place) if feature.get("names") else values
    return values


def _class_names(values: list[int | None], names: list[str], place: Place) -> list[str | None]:
    for value, row in zip(values, place.rows, strict=True):
        if value is not None and not -1 <= value < len(names):
            raise UserError(f"{place.source}, row {row}: there is no class {value} among its {len(names)}.")
    return [None if value is None or value == -1 else names[value] for value in values]


def _structs(array: Any, feature: dict[str, Any], place: Place) -> list[Any]:
    if feature.get("_type") == "Sequence":  # `datasets` 3 stores a sequence of structs as a struct of lists.
        feature = {name: [own] for name, own in feature["feature"].items()}
    fields = {
        field.name: plain_values(values, feature.get(field.name), place)
        for field, values in zip(array.type, array.flatten(), strict=True)
    }
    if "bytes" in fields and fields.keys() <= {"bytes", "path"}:
        pairs = zip(fields["bytes"], fields.get("path", [None] * len(array)), strict=True)
        return [Embedded(p or None, own.location) if isinstance(own, Embedded) else p for own, p in pairs]
    return [
        dict(zip(fields, values, strict=True)) if is_valid else None
        for is_valid, *values in zip(array.is_valid().to_pylist(), *fields.values(), strict=True)
    ]


def _lists(array: Any, feature: Any, place: Place) -> list[Any]:
    inner = feature[0] if isinstance(feature, list) else (feature or {}).get("feature")
    lengths = pc.list_value_length(array).to_pylist()
    rows = [row for row, length in zip(place.rows, lengths, strict=True) for _ in range(length or 0)]
    values = iter(plain_values(array.flatten(), inner, place._replace(rows=rows)))
    return [None if length is None else list(islice(values, length)) for length in lengths]


def _images(array: Any, place: Place) -> list[Embedded | None]:
    """Only the offsets are read, and never the bytes."""
    assert place.locate
    if array.null_count == len(array):
        return [None] * len(array)
    _, layout, *buffers = array.buffers()
    first, stop = array.offset, array.offset + len(array)
    is_valid = array.is_valid().to_pylist()
    if array.type == pa.binary_view():
        views = np.frombuffer(layout, "<i4", 4 * stop).reshape(-1, 4)[first:].tolist()
        # Up to 12 bytes lie in the view itself. They are no image, and count as an empty one.
        spans = [
            (buffers[buffer].address + start, size) if valid and size > 12 else (0, 0)
            for valid, (size, _, buffer, start) in zip(is_valid, views, strict=True)
        ]
    else:
        starts = np.frombuffer(layout, "<i4" if array.type == pa.binary() else "<i8", stop + 1)[first:]
        addresses = [buffers[0].address + start for start in starts[:-1].tolist()]
        spans = list(zip(addresses, np.diff(starts).tolist(), strict=True))
    return [
        Embedded(None, place.locate(address, size, row)) if valid else None
        for valid, (address, size), row in zip(is_valid, spans, place.rows, strict=True)
    ]
