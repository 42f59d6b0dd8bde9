"""A code hash covers everything that a module can import, and nothing else."""

import sys

import pytest

from tests.helpers import run_python
from workbench.jobs import code_hash
from workbench.jobs.code_hash import compute_code_hash, find_dependencies


def clear_caches():
    for function in (compute_code_hash, code_hash._list_packages, code_hash._read_package):
        function.cache_clear()


@pytest.fixture
def hash_source_tree(tmp_path, monkeypatch):
    """A function that writes files into a stub of the package, and returns the hash of `workbench.caller`."""

    def write_and_hash(sources):
        for name, source in sources.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(source.encode())
        clear_caches()
        return compute_code_hash("workbench.caller")

    for package in ("caller", "direct", "indirect", "unrelated"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    monkeypatch.setattr(code_hash, "_ROOT_DIRECTORY", tmp_path)
    monkeypatch.setattr(sys.modules["workbench"], "__path__", [str(tmp_path)])
    yield write_and_hash
    clear_caches()


@pytest.mark.parametrize(
    "statement",
    [
        "import workbench.direct.module",
        "from workbench.direct.module import name",
        "from workbench import direct as alias  # comment",
        "from workbench import (\n    caller,\n    direct,\n)",
        "def function():\n    from workbench.direct import name",
    ],
)
def test_code_hash_changes_only_with_transitive_dependencies(hash_source_tree, statement):
    original = hash_source_tree({"caller/main.py": statement, "direct/a.py": "import workbench.indirect\n"})
    assert hash_source_tree({"unrelated/a.py": "x = 1"}) == original
    assert hash_source_tree({"direct/a.py": "import workbench.indirect\r\n"}) == original
    hashes = [hash_source_tree({f"{name}/new.py": "x = 1"}) for name in ("caller", "direct", "indirect")]
    assert len({original, *hashes}) == 4


@pytest.mark.parametrize("statement", ["import workbench as wb", "from workbench import quantize"])
def test_import_of_root_package_depends_on_every_package(hash_source_tree, statement):
    assert hash_source_tree({"caller/main.py": statement}) != hash_source_tree({"unrelated/a.py": "x = 1"})


def test_dependencies_cover_every_module_that_a_sweep_loads():
    program = """
        import sys, workbench.sweeps
        print(*(name for name in sys.modules if name.startswith(("workbench.", "workbench_kernels"))))
    """
    prefixes = tuple(find_dependencies("workbench.sweeps"))
    assert [name for name in run_python(program).split() if not name.startswith(prefixes)] == []
    assert not {"workbench.models", "workbench.plot"} & set(prefixes)


def test_model_dependencies_include_models_and_kernels():
    expected = {"workbench.models", "workbench.methods", "workbench.ops", "workbench_kernels"}
    assert expected <= set(find_dependencies("workbench.models.loading"))


def test_code_hash_rejects_module_outside_the_project():
    with pytest.raises(ValueError, match=r"module_name .* got 'numpy'"):
        compute_code_hash("numpy")
