"""A quantized model that is moved to the GPU."""

import torch
from torch import nn

import workbench as wb


class TinyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv = nn.Embedding(20, 32), nn.Conv2d(2, 2, 3, padding=1, bias=False)
        self.projection, self.lm_head = nn.Linear(32, 32, bias=False), nn.Linear(32, 20, bias=False)
        self.lm_head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.lm_head(self.projection(self.conv(self.embedding(tokens).view(-1, 2, 4, 4)).flatten(1)))


@torch.no_grad()
def test_gpu_model_output_and_export_match_cpu(gpu, tmp_path):
    torch.manual_seed(0)
    quantized = wb.quantize_model(TinyModel(), "int4-g16-asym", head="int4-g16-asym")
    tokens = torch.tensor([3, 19])
    expected, actual = quantized(tokens), quantized.cuda()(tokens.cuda())
    assert actual.is_cuda
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)
    loaded = wb.load_quantized_model(wb.export(quantized, tmp_path / "tiny.safetensors"), TinyModel())
    assert torch.equal(loaded(tokens), expected)
    assert torch.equal(quantized.cpu()(tokens), expected)
