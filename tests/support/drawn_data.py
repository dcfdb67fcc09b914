"""Draws files from a seed: every Arrow type or tf.Example kind, with nulls, and with files that disagree.

What they hold is read back by pyarrow or protobuf. `Drawn.check` compares the arrays of batches with that.
"""

import dataclasses
import decimal
import fractions
import gzip
import io
import math
import random
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import records
from tests.support.by_protobuf import by_protobuf

COLUMNS = 8
UNITS = {"s": 10**6, "ms": 10**3, "us": 1, "ns": fractions.Fraction(1, 1000)}  # in microseconds
NUMBERS = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS += [pa.float16(), pa.float32(), pa.float64()]
DECIMALS = [pa.decimal128(*form) for form in ((5, 0), (5, 2), (15, 7), (18, 2), (38, 0), (38, 18))]
DECIMALS += [pa.decimal256(60, 0), pa.decimal256(60, 30)]
TIMES = [pa.timestamp(unit, zone) for unit in UNITS for zone in (None, "Europe/Paris")]
TIMES += [pa.duration(unit) for unit in UNITS]
TIMES += [pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"), pa.date32(), pa.date64()]
TEXTS = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.binary(16)]
TEXTS += [getattr(pa, name)() for name in ("string_view", "binary_view") if hasattr(pa, name)]
FAMILIES = [NUMBERS, NUMBERS + DECIMALS, DECIMALS, TIMES, TEXTS, [pa.bool_(), pa.null(), pa.month_day_nano_interval()]]
WRAPPERS = [
    "list",
    "large_list",
    "list_view",
    "fixed",
    "struct",
    "dictionary",
    "map",
    "tensor",
    "uuid",
    "runs",
    "union",
]


@dataclasses.dataclass
class Drawn:
    """Each row also has "id", its number from 0."""

    folder: str
    # For each feature and row: None, a value, or lists of those. A time is in microseconds and a date in days.
    stored: dict[str, list]
    tame: set[str]  # features that nothing gives a reason to refuse

    def check(self, name, ids, array, fill=None, lengths=None):
        """The feature's rows with these ids must be the stored ones. `fill` is one value for all."""
        assert len(ids) == len(array)
        for place, number in enumerate(ids):
            stored = self.stored[name][number]
            where = f"{name!r} of row {number} in {self.folder}: {stored!r} came as {array[place]!r}"
            if lengths is not None:
                count = len(stored) if isinstance(stored, list) else int(stored is not None)
                assert lengths[place] == count, where
            assert _is_same(stored, np.asarray(array[place], array.dtype), fill, lengths is not None), where

    def check_refusal(self, name, error):
        """It must name the feature and a file, and have a reason."""
        assert repr(name) in str(error), error
        assert self.folder in str(error) or "No row has a value" in str(error), error
        assert name not in self.tame, error


def compare(drawn, read, **options):
    """Reads each feature alone, by `read(folder, features=..., **options)`. Returns the errors by feature."""
    refused = {}
    for name in drawn.stored:
        try:
            arrays = read(drawn.folder, features=["id", name], **options)
        except ValueError as error:
            drawn.check_refusal(name, error)
            refused[name] = str(error)
            continue
        assert sorted(arrays["id"].tolist()) == list(range(len(drawn.stored[name])))
        drawn.check(name, arrays["id"].tolist(), arrays[name], options.get("fill"), arrays.get(f"{name}/length"))
    return refused


def draw(seed, folder):
    """Parquet for two seeds of three, else TFRecords."""
    folder.mkdir(parents=True)
    return (_examples if seed % 3 == 2 else _parquet)(random.Random(seed), folder)


def _is_same(stored, array, fill, shows_missing):
    if array.ndim == 0:
        if isinstance(stored, list):  # of at most one value
            return len(stored) <= 1 and _is_same(
                stored[0] if stored else None, array, fill, shows_missing and not stored
            )
        if stored is not None:
            return _equals(stored, array.item())
        if array.dtype.kind in "iub" and fill is not None:
            return array.item() == fill
        return (array.dtype.kind in "fO" or shows_missing) and _is_padding(array)
    items = stored if isinstance(stored, list) else [] if stored is None else [stored]
    rows = [np.asarray(row, array.dtype) for row in array]
    are_same = all(_is_same(item, row, fill, False) for item, row in zip(items, rows, strict=False))
    return len(items) <= len(rows) and are_same and _is_padding(array[len(items) :])


def _is_padding(array):
    return all(value != value if array.dtype.kind == "f" else not value for value in array.ravel().tolist())


def _equals(stored, value):
    if isinstance(stored, decimal.Decimal):  # the nearest float, from which it can be told again
        return (
            stored == value
            if isinstance(value, int)
            else float(stored) == value and stored == decimal.Decimal(repr(value))
        )
    if isinstance(stored, float) and isinstance(value, float):
        return (math.isnan(stored) and math.isnan(value)) or struct.pack("d", stored) == struct.pack("d", value)
    return stored == value  # Python compares an integer with a float exactly


def _parquet(numbers, folder):
    sizes = [numbers.randint(1, 12) for _ in range(numbers.randint(1, 3))]
    as_int96 = numbers.random() < 0.25
    columns = {f"c{number}": _column(numbers, sizes) for number in range(COLUMNS)}
    stored = {}
    for file, size in enumerate(sizes):
        first = sum(sizes[:file])
        arrays = {name: by_file[file] for name, (by_file, _) in columns.items() if by_file[file] is not None}
        table = pa.table({"id": range(first, first + size), **arrays})
        options = {"use_deprecated_int96_timestamps": as_int96, "write_statistics": numbers.random() < 0.5}
        pq.write_table(table, folder / f"part-{file}", row_group_size=numbers.randint(2, 12), **options)
        by_pyarrow = pq.read_table(folder / f"part-{file}")
        for name, array in arrays.items():
            # pyarrow's own reader lets INT96 wrap around, so there it is what was written that counts.
            is_int96 = as_int96 and "timestamp" in str(array.type)
            for row, scalar in enumerate(array if is_int96 else by_pyarrow[name], first):
                for leaf in _leaf_names(name, scalar.type):
                    stored.setdefault(leaf, [None] * sum(sizes))[row] = _plain(scalar, leaf.split(".")[1:])
    return Drawn(str(folder), stored, {name for name in stored if columns[name.partition(".")[0]][1]})


def _column(numbers, sizes):
    """An array or None for each file, and whether it is tame."""
    while True:
        family = numbers.choice(FAMILIES)
        kind = numbers.choice(family)
        wrappers = numbers.choices(WRAPPERS, k=numbers.choice([0, 0, 1, 1, 2]))
        has_nulls, is_extreme, disagrees = (numbers.random() < 0.35 for _ in range(3))
        by_file = []
        for size in sizes:
            own_kind = kind
            own_wrappers = wrappers
            if disagrees:
                own_kind = numbers.choice(numbers.choice([family, family, [kind], numbers.choice(FAMILIES)]))
                own_wrappers = wrappers if numbers.random() < 0.85 else ["list", *wrappers]
            by_file.append(_storable(_Arrays(numbers, has_nulls, is_extreme), own_kind, own_wrappers, size))
        if all(array is not None for array in by_file):
            break
    if disagrees and numbers.random() < 0.3:
        by_file[numbers.randrange(len(sizes))] = None
    is_readable = "map" not in wrappers and not pa.types.is_null(kind)
    return by_file, is_readable and not (has_nulls or is_extreme or disagrees)


def _storable(arrays, kind, wrappers, size):
    """None unless this pyarrow can make the array, write it as Parquet, and read it again."""
    try:
        array = arrays.wrapped(kind, wrappers, size)
        for group_rows in (1, size):
            pq.write_table(pa.table({"x": array}), content := io.BytesIO(), row_group_size=group_rows)
            pq.read_table(content)
    except (pa.ArrowException, OSError, AttributeError, TypeError):
        return None
    return array


@dataclasses.dataclass
class _Arrays:
    numbers: random.Random
    has_nulls: bool
    is_extreme: bool

    def wrapped(self, kind, wrappers, size):
        if not wrappers:
            return self.single(kind, size)
        wrapper, *inner = wrappers
        if wrapper in ("list", "large_list", "list_view", "map"):
            return self.lists(wrapper, kind, inner, size)
        if wrapper == "fixed":
            return pa.FixedSizeListArray.from_arrays(self.wrapped(kind, inner, 2 * size), 2)
        if wrapper == "tensor":
            storage = pa.FixedSizeListArray.from_arrays(self.single(kind, 6 * size), 6)
            return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(kind, [2, 3, 1]), storage)
        if wrapper == "uuid":
            return pa.ExtensionArray.from_storage(pa.uuid(), self.single(pa.binary(16), size))
        items = self.wrapped(kind, inner, size)
        if wrapper == "struct":
            return pa.StructArray.from_arrays([items], ["x"], mask=pa.array(self.nulls(size), pa.bool_()))
        if wrapper == "runs":
            return pa.RunEndEncodedArray.from_arrays(list(range(1, size + 1)), items)
        if wrapper == "union":
            return pa.UnionArray.from_sparse(pa.array([0] * size, pa.int8()), [items])
        return items.dictionary_encode()

    def lists(self, wrapper, kind, inner, size):
        nulls = self.nulls(size)
        lengths = [0 if is_null else self.numbers.randint(0 if self.has_nulls else 1, 3) for is_null in nulls]
        offsets = np.cumsum([0, *lengths]).tolist()
        items = self.wrapped(kind, inner, offsets[-1])
        if wrapper == "map":
            return pa.MapArray.from_arrays(offsets, pa.array(range(len(items)), pa.int64()), items)
        mask = pa.array(nulls, pa.bool_())
        if wrapper == "list_view":
            return pa.ListViewArray.from_arrays(offsets[:-1], lengths, items, mask=mask)
        return (pa.ListArray if wrapper == "list" else pa.LargeListArray).from_arrays(offsets, items, mask=mask)

    def nulls(self, size):
        return [self.has_nulls and self.numbers.random() < 0.2 for _ in range(size)]

    def single(self, kind, size):
        if pa.types.is_null(kind):
            return pa.nulls(size)
        values = [None if is_null else self.value(kind) for is_null in self.nulls(size)]
        if kind in TIMES:
            return pa.array(values, pa.int64() if kind.bit_width == 64 else pa.int32()).view(kind)
        return pa.array(values, kind)

    def value(self, kind):
        numbers = self.numbers
        if pa.types.is_integer(kind):
            return self.integer(np.iinfo(kind.to_pandas_dtype()))
        if pa.types.is_floating(kind):
            limits = np.finfo(kind.to_pandas_dtype())
            extremes = [math.nan, math.inf, -0.0, limits.max, limits.smallest_subnormal, numbers.random()]
            return kind.to_pandas_dtype()(numbers.choice(extremes) if self.is_extreme else numbers.randint(-99, 99) / 4)
        if pa.types.is_decimal(kind):
            digits = numbers.randint(1, kind.precision if self.is_extreme else min(kind.precision, 15))
            return decimal.Decimal(f"{numbers.randint(1 - 10**digits, 10**digits - 1)}e-{kind.scale}")
        if kind in TIMES:
            return self.time(kind)
        if kind == pa.binary(16):
            return numbers.randbytes(15) + b"\0"
        if kind in TEXTS:
            return numbers.choice(["", "a", "é😀", "ends in \0", "x" * 300])
        return numbers.random() < 0.5 if pa.types.is_boolean(kind) else pa.MonthDayNano([1, 2, 3])

    def integer(self, limits):
        if not self.is_extreme:
            return self.numbers.randint(1, 99)
        choices = [limits.min, limits.max, 0, 2**11 + 1, 2**24 + 1, 2**53 + 1, self.numbers.randint(-99, 99)]
        return min(max(self.numbers.choice(choices), limits.min), limits.max)

    def time(self, kind):
        if pa.types.is_date(kind):
            return self.numbers.randint(-700_000, 2_932_896) * (1 if kind == pa.date32() else 86_400_000)
        seconds = self.numbers.randint(0, 86_399 if pa.types.is_time(kind) else 2 * 10**9)
        if self.is_extreme and kind.unit != "ns" and not pa.types.is_time(kind):
            seconds = self.numbers.choice([seconds, -seconds, 253_402_214_400])  # the year 9999
        return int(seconds * 10**6 / fractions.Fraction(UNITS[kind.unit])) + self.is_extreme * self.numbers.randint(
            0, 1
        )


def _leaf_names(name, kind):
    if pa.types.is_struct(kind):
        return [leaf for field in kind for leaf in _leaf_names(f"{name}.{field.name}", field.type)]
    return _leaf_names(name, kind.value_type) if hasattr(kind, "value_type") else [name]


def _plain(scalar, fields):
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if isinstance(kind, pa.FixedShapeTensorType):
        return np.array(_plain(scalar.value, fields), object).reshape(kind.shape).tolist()
    if isinstance(kind, pa.BaseExtensionType) or pa.types.is_dictionary(kind):
        return _plain(scalar.value, fields)
    if pa.types.is_struct(kind):
        return _plain(scalar[fields[0]], fields[1:])
    if hasattr(kind, "value_type"):
        return [_plain(item, fields) for item in scalar.values]
    if pa.types.is_date(kind):
        return scalar.value // (1 if kind == pa.date32() else 86_400_000)
    if pa.types.is_temporal(kind):
        return scalar.value * UNITS[kind.unit]
    value = scalar.as_py()
    return value.encode() if isinstance(value, str) else float(value) if pa.types.is_floating(kind) else value


def _examples(numbers, folder):
    """The last two features are feature lists, in some draws."""
    kinds = [pa.int64(), pa.float32(), pa.large_string()]
    names = [f"c{number}" for number in range(COLUMNS)]
    sequences = names[-2:] if numbers.random() < 0.4 else []
    habits = {name: _Arrays(numbers, numbers.random() < 0.4, numbers.random() < 0.4) for name in names}
    usual = {name: (numbers.choice(kinds), numbers.choice([1, 1, 3])) for name in names}
    disagreeing = {name for name in names if numbers.random() < 0.3}

    def cell(name, kind, most):
        habit = habits[name]
        count = 0 if habit.nulls(1)[0] else numbers.randint(1, most)
        values = habit.single(kind, count).drop_null().to_pylist()
        empty = numbers.choice([b"", records.field(3 - kinds.index(kind), b"")])  # without a kind, or with one
        return records.cell([value.encode() if isinstance(value, str) else value for value in values]) or empty

    def record(number, forms):
        cells = {"id": records.cell([number])}
        lists = b""
        for name, form in forms.items():
            if form is None or habits[name].nulls(1)[0]:
                continue
            if name in sequences:
                steps = b"".join(records.field(1, cell(name, *form)) for _ in range(numbers.randint(1, 3)))
                lists += records.field(1, records.field(1, name.encode()) + records.field(2, steps))
            else:
                cells[name] = cell(name, *form)
        return records.example_of_cells(cells) + (records.field(2, lists) if lists else b"")

    rows = []
    for file in range(numbers.randint(1, 3)):
        forms = usual | {
            name: numbers.choice([None, usual[name], (numbers.choice(kinds), 3)]) for name in sorted(disagreeing)
        }
        serialized = [record(len(rows) + row, forms) for row in range(numbers.randint(1, 12))]
        content = records.framed(serialized)
        (folder / f"part-{file}").write_bytes(numbers.choice([content, gzip.compress(content, mtime=0)]))
        rows += map(by_protobuf, serialized)
    tame = {name for name in names if not (habits[name].has_nulls or name in disagreeing)}
    return Drawn(str(folder), {name: [row.get(name) for row in rows] for name in names}, tame)
