"""The figures of `benchmarks.reading`, beside their targets."""

from collections.abc import Iterator

from benchmarks import reading
from benchmarks.harness.session import Session
from benchmarks.harness.tables import Target, compared, comparison, number

_FLAT = Target("at most", 1.1)


def measure(session: Session) -> Iterator[str]:
    figures = reading.measure(session.rounds(3), **({"files": 1} if session.smoke else {}))
    rows = (
        [
            f"Rows a second: {name}",
            number(row["rows_a_second"]),
            number(row["tf_data_rows_a_second"]),
            f"{row['ratio']:.2f}",
            *Target("at least", 1).cells(row["ratio"]),
        ]
        for name, row in figures["speed"].items()
    )
    yield comparison("tf.data", *rows)
    memory = figures["memory"]
    row = compared("Peak memory, MiB", [memory["mib_at_ten_times"]], [memory["mib"]], _FLAT)
    yield comparison("The data once", row, ours="Ten times the data")
