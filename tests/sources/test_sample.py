import subprocess
import sys
from pathlib import Path

from safetensors import safe_open

from workbench.sources import load, sample_activations

DATA = Path(__file__).parents[2] / "data"


def test_sample_activations_match_weight_shapes():
    weights, inputs = load(), sample_activations()
    assert weights.name == "sample"
    assert len(weights) == 8
    assert list(inputs) == list(weights)
    for name, weight in weights.items():
        assert (inputs[name].float() @ weight.float().T).isfinite().all()


def test_sample_includes_massive_activation():
    magnitudes = sample_activations()["smollm2.layers.11.mlp.down_proj"].abs()
    assert magnitudes.max() > 10_000 * magnitudes.median()


def test_sample_files_are_small_and_versioned():
    files = list(DATA.glob("*.safetensors"))
    assert sum(file.stat().st_size for file in files) < 3_000_000
    assert [safe_open(file, "pt").metadata() for file in files] == [{"format_version": "1"}] * 2


def test_loading_does_not_import_transformers():
    script = "import sys; from workbench.sources import load; load(); print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
