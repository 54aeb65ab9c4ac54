"""onnxruntime-genai generates from a folder with an int8 cache, last logits, or both."""

import json

import numpy as np
import onnx
import pytest

import nc_onnx
from tests.models.shipped import HEAD, token_ids
from tests.models.writers import mean_kl, stepped_logits, with_rotation, writer

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
PAD = 0
CONFIG = {
    "model": {
        "type": "llama",
        "vocab_size": 1024,
        "context_length": 512,
        "bos_token_id": 1,
        "eos_token_id": PAD,
        "pad_token_id": PAD,
        "decoder": {
            "filename": "model.onnx",
            "head_size": HEAD,
            "hidden_size": 64,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "num_hidden_layers": 2,
            "inputs": {
                "input_ids": "input_ids",
                "attention_mask": "attention_mask",
                "past_key_names": "past_key_values.%d.key",
                "past_value_names": "past_key_values.%d.value",
            },
            "outputs": {
                "logits": "logits",
                "present_key_names": "present.%d.key",
                "present_value_names": "present.%d.value",
            },
        },
    },
    "search": {"max_length": 64, "min_length": 64, "past_present_share_buffer": True},
}


def generate(folder, prompts, steps):
    """Each row's new tokens, and the logits that they were chosen from."""
    import onnxruntime_genai as og

    model = og.Model(str(folder))
    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=len(prompts))
    generator = og.Generator(model, params)
    generator.append_tokens(prompts.astype(np.int32))
    logits, tokens = [], []
    for _ in range(steps):
        logits.append(np.array(generator.get_logits())[:, -1])
        generator.generate_next_token()
        tokens.append(np.array(generator.get_next_tokens()))
    return np.stack(tokens, 1).astype(np.int64), np.stack(logits, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"last_logits": True},
        {"kv_cache_bits": 8},
        {"last_logits": True, "kv_cache_bits": 8, "bits_per_weight": 10},
    ],
)
def test_generation_follows_float_for_one_prompt_and_for_a_padded_batch(options, tmp_path):
    source = with_rotation(writer())
    (tmp_path / "in").mkdir()
    onnx.save(source, tmp_path / "in/model.onnx")
    (tmp_path / "in/genai_config.json").write_text(json.dumps(CONFIG))
    result = nc_onnx.quantize(tmp_path / "in", tmp_path / "out", {"auto": options})
    assert result.report.verdict == "accurate"

    prompts = token_ids(2, 12, seed=9)
    prompts[1, 5:] = PAD
    for batch in (prompts[:1], prompts):
        tokens, logits = generate(tmp_path / "out", batch, 20)
        for prompt, written, got in zip(batch, tokens, logits, strict=True):
            text = np.append(prompt[prompt != PAD], written[:-1])[None]
            want = stepped_logits(source, text, (prompt != PAD).sum())[0]
            assert mean_kl(want[:1], got[:1]) < 0.05 and mean_kl(want, got) < 0.02
