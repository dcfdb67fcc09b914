"""Values that a careless conversion would change."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.records import FORMATS, every_row, write
from tfx_k8s_trainer import worker
from tfx_k8s_trainer.worker._data import layout


def put(path, int96=False, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=int96)
    return path


def x_of(files, **options):
    return every_row(files, **options)["x"].tolist()


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_missing_integer_fails_at_the_call_unless_fill_or_lengths_is_given(tmp_path, file_format):
    path = write(tmp_path / "data", [{"x": [1], "f": [0.5], "t": [b"a"]}, {"other": [0.0]}], file_format)
    with pytest.raises(ValueError, match=f"{path}: 'x' has no value in some rows.*fill={{'x'"):
        worker.batches(path, 1, fill={"f": 0})
    assert x_of(path, lengths=True) == [1, 0]
    read = every_row(path, features=["x", "f", "t"], fill=np.int8(-1))
    np.testing.assert_equal(read, {"x": [1, -1], "f": [0.5, np.nan], "t": [b"a", b""]})
    read = every_row(path, features=["x", "f", "t"], fill={"x": 7.0, "f": 2, "t": "?"})
    np.testing.assert_equal(read, {"x": [1, 7], "f": [0.5, 2], "t": [b"a", b"?"]})


def test_parquets_statistics_show_a_late_null_at_the_call(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "SAMPLE_BYTES", 1)
    put(tmp_path / "a", x=[True])
    with pytest.raises(ValueError, match=f"{put(tmp_path / 'b', x=[True, None])}: 'x' has no value"):
        worker.batches(tmp_path, 1)


@pytest.mark.parametrize("value", [1, "one", [1, 2]])
def test_a_file_that_lacks_a_column_is_named(tmp_path, value):
    put(tmp_path / "a", x=[value], id=[0])
    with pytest.raises(ValueError, match=f"{put(tmp_path / 'b', id=[1])}: it has no column 'x'"):
        worker.batches(tmp_path, 1)
    assert every_row(tmp_path, lengths=True)["x/length"][1] == 0


def test_lengths_cannot_show_a_null_inside_a_list_and_fill_leaves_the_padding(tmp_path):
    path = put(tmp_path / "data", x=[[1, None], [2]])
    with pytest.raises(ValueError, match=f"{path}: 'x' has no value inside a list"):
        x_of(path, lengths=True)
    assert x_of(path, fill=-1) == [[1, -1], [2, 0]]


@pytest.mark.parametrize(("kind", "fill"), [(pa.uint8(), -1), (pa.bool_(), 2), (pa.int64(), 0.5), (pa.string(), 1)])
def test_a_fill_that_the_type_cannot_hold_is_refused(tmp_path, kind, fill):
    path = put(tmp_path / "data", x=pa.array([1, None]).cast(kind))
    with pytest.raises(ValueError, match=f"'x' is .*cannot hold the fill {fill}"):
        worker.batches(path, 1, fill={"x": fill})


def test_one_fill_for_all_need_not_suit_a_feature_that_misses_nothing(tmp_path):
    assert x_of(put(tmp_path / "data", x=[1, None], flag=[True, False]), fill=-1) == [1, -1]


def test_decimals_are_exact_or_refused(tmp_path):
    def decimals(scale, *texts):
        return put(tmp_path / "data", x=pa.array(map(Decimal, texts), pa.decimal128(38, scale)))

    assert x_of(decimals(0, 2**53, 2**53 + 1)) == [2**53, 2**53 + 1]
    assert x_of(decimals(18, "1.1", "12345.67", "1e-18")) == [1.1, 12345.67, 1e-18]
    for scale, text in [(0, 2**63), (18, "1.000000000000000001")]:
        with pytest.raises(ValueError, match=r"data: 'x' is a decimal128.* with more digits than"):
            x_of(decimals(scale, text))


@pytest.mark.parametrize("int96", [False, True])
def test_times_are_microseconds_in_every_call_or_refused(tmp_path, int96):
    day = dt.datetime(2020, 1, 1, tzinfo=dt.timezone.utc)
    for unit in ("s", "ms", "us", "ns"):
        assert x_of(put(tmp_path / unit, int96, x=pa.array([day], pa.timestamp(unit)))) == [1_577_836_800 * 10**6]
    assert x_of(put(tmp_path / "far", int96, x=[day.replace(9999, 12, 31)])) == [253_402_214_400 * 10**6]
    with pytest.raises(ValueError, match="fine: 'x' has a time that 64 bits of whole microseconds cannot hold"):
        x_of(put(tmp_path / "fine", int96, x=pa.array([[1001]], pa.list_(pa.timestamp("ns")))))


@pytest.mark.parametrize(
    ("names", "values"), [(["007", "7"], [b"007", b"7"]), (["01", "12"], [1, 12]), (["0x10", "1"], [b"0x10", b"1"])]
)
def test_partitions_that_differ_stay_apart(tmp_path, names, values):
    for name in names:
        put(tmp_path / f"x={name}/data", id=[0])
    assert x_of(tmp_path) == values


@pytest.mark.parametrize("shape", [(4,), (3, 2), (3, 2, 1)])
def test_a_tensor_keeps_its_shape(tmp_path, shape):
    tensors = np.arange(2 * np.prod(shape)).reshape(2, *shape)
    storage = pa.FixedSizeListArray.from_arrays(tensors.ravel(), tensors[0].size)
    column = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int64(), shape), storage)
    assert x_of(put(tmp_path / "data", x=column)) == tensors.tolist()


def test_empty_lists_of_an_extension_type(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[1, 2]]))
    column = pa.ListArray.from_arrays([0, 0, 1], tensors)
    pq.write_table(pa.table({"x": column}), tmp_path / "data", row_group_size=1)
    assert x_of(tmp_path / "data") == [[[0, 0]], [[1, 2]]]


def test_a_tensor_whose_order_or_shape_is_not_known_is_refused(tmp_path):
    storage = pa.FixedSizeListArray.from_arrays(np.arange(6), 6)
    permuted = pa.fixed_shape_tensor(pa.int64(), (2, 3), permutation=(1, 0))
    put(tmp_path / "permuted", x=pa.ExtensionArray.from_storage(permuted, storage))
    foreign = pa.field("x", storage.type, metadata={"ARROW:extension:name": "library.tensor"})
    pq.write_table(pa.table([storage], schema=pa.schema([foreign])), tmp_path / "foreign")
    for name in ("permuted", "foreign"):
        with pytest.raises(ValueError, match=f"{name}: 'x' is a .* whose shape worker.batches cannot tell"):
            x_of(tmp_path / name)
