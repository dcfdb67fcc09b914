"""Chooses the source that suits the files and surveys its first rows, for the reader and `table`."""

from __future__ import annotations

from tfx_k8s_trainer.worker._data.blocks import Source
from tfx_k8s_trainer.worker._data.file_formats import FileFormat
from tfx_k8s_trainer.worker._data.files import File
from tfx_k8s_trainer.worker._data.options import Options, require_arrow
from tfx_k8s_trainer.worker._data.survey import Survey


def surveyed(found: list[File], options: Options, least_rows: int = 1) -> tuple[Source, Survey]:
    source = _source(found, options)
    survey = source and source.survey(least_rows)
    if not source or not survey or not survey.rows:
        raise ValueError(f"There are no rows in {options.where}. Check the component that wrote this split.")
    return source, survey


def _source(found: list[File], options: Options) -> Source | None:
    parquet = [file for file in found if file.format == FileFormat.PARQUET]
    if other := next((file for file in found if file.format != FileFormat.PARQUET), None):
        if parquet:
            raise ValueError(
                f"{parquet[0].path} is Parquet and {other.path} is not. Give worker.batches files of one format."
            )
        from tfx_k8s_trainer.worker._data.formats.example_source import ExampleSource

        return ExampleSource(found, options)
    if not parquet:
        return None
    require_arrow("Reading Parquet", "pyarrow.parquet")
    from tfx_k8s_trainer.worker._data.formats.parquet_source import ParquetSource

    return ParquetSource(found, options)
