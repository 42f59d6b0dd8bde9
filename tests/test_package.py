"""Consistency of information that is duplicated between the package, its docs and its environment file."""

import ast
import re
import tomllib
from pathlib import Path

import workbench as wb

ROOT = Path(__file__).parents[1]


def test_type_checking_imports_match_lazy_names():
    (block,) = (node for node in ast.parse(Path(wb.__file__).read_text()).body if isinstance(node, ast.If))
    declared = {alias.asname: statement.module for statement in block.body for alias in statement.names}
    lazy = {name: f"workbench.{module}" for name, module in wb._MODULES.items()}
    assert declared == lazy | dict.fromkeys(wb._SUBMODULES, "workbench")
    assert all(getattr(wb, name) for name in dir(wb))


def test_docs_reference_only_existing_names():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    assert set(re.findall(r"\bwb\.(\w+)", text)) <= set(dir(wb))
    assert set(re.findall(r"\bwb\.plot\.(\w+)", text)) <= set(wb.plot.__all__)


def test_conda_environment_covers_pip_dependencies():
    pip_requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    conda_requirements = re.findall(
        r"(?m)^  - (\S+)$", (ROOT / "environment.yml").read_text().split("dependencies:")[1]
    )
    conda_names = {re.sub(r"^python-|-base", "", requirement) for requirement in conda_requirements}
    excluded_names = ("huggingface-hub", "safetensors", "torch")  # from pip, and as pytorch-cpu
    assert {
        requirement for requirement in pip_requirements if not requirement.startswith(excluded_names)
    } <= conda_names
