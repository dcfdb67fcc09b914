"""Each patch mends a fault of TensorFlow or Keras. When one of these fails, upstream has changed: review that patch."""

import functools

import pytest

from tests.local.frameworks.tensorflow import twins

FAULTS = twins.names("upstream")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return functools.cache(
        lambda library: twins.outcomes(tmp_path_factory.mktemp("root"), FAULTS, library, 2, independent_ranks=True)
    )


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("library", twins.LIBRARIES)
def test_the_unpatched_library_still_has_the_fault(outcomes, library, fault):
    assert [rank[fault] for rank in outcomes(library)] == [[True], [True]]
