import importlib
import pkgutil

import pytest

import benchmarks


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [found.name for found in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
)
def test_a_benchmark_imports_only_names_that_exist(name):
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        assert not error.name.startswith(("swag_dist", "benchmarks"))
        pytest.skip(f"needs {error.name}")
