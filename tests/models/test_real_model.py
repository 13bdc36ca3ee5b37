import pytest
import torch
import transformers

import shoal
from shoal.kernels.cpu.native import runnable_paths
from tests.support.checkpoints import PROSE, oracle_logprobs


@pytest.fixture(scope="module")
def oracle(real_folder):
    tokens = transformers.AutoTokenizer.from_pretrained(real_folder)(PROSE).input_ids[:1501]
    assert len(tokens) == 1501
    model = transformers.AutoModelForCausalLM.from_pretrained(real_folder, dtype=torch.float32)
    return tokens, oracle_logprobs(model, tokens)


@pytest.mark.parametrize("isa", runnable_paths())
@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 0.06), ("float32", 0.001)])
def test_logprobs_on_prose_are_close_to_float32_transformers(real_folder, oracle, isa, dtype, bound):
    tokens, expected = oracle
    (scored,) = shoal.LLM(real_folder, dtype=dtype, cpu_isa=isa).generate(tokens, max_tokens=0, prompt_logprobs=0)
    distance = (torch.tensor(scored.prompt_logprobs) - expected).abs().mean()
    print(f"{isa} {dtype}: {distance:.6f}")
    assert distance < bound
