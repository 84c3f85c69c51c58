"""Only norms that compute Llama's RMSNorm are replaced by the fused kernel."""

import pytest
import torch
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from yeasayer.backends.huggingface.linears import find_fast_forwards


@pytest.mark.parametrize(
    "norm_class", [CohereLayerNorm, Gemma2RMSNorm, Qwen3NextRMSNormGated, Olmo2RMSNorm]
)
def test_other_norms_are_not_replaced(norm_class):
    assert not find_fast_forwards(norm_class(16))


@pytest.mark.parametrize(
    ("weight_dtype", "input_dtype"),
    [
        (torch.float32, torch.float32),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.bfloat16),
    ],
)
def test_fused_norm_matches_module(weight_dtype, input_dtype):
    torch.manual_seed(0)
    norm = LlamaRMSNorm(16, eps=0.1).to(weight_dtype)
    torch.nn.init.normal_(norm.weight)
    hidden_states = (torch.randn(1, 5, 3, 16) + 1).to(input_dtype)
    actual, expected = find_fast_forwards(norm)[norm](hidden_states), norm(hidden_states)
    assert actual.dtype == expected.dtype
    tolerance = 4 * torch.finfo(input_dtype).eps
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)
