"""Export SmolLM2-135M-Instruct with a key/value cache: python examples/export_decoder.py FOLDER

The inputs and outputs are those of Hugging Face Optimum's decoders. Needs torch, transformers and
onnxscript, which nc_onnx itself does not.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


class WithCache(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        ids: torch.Tensor,
        mask: torch.Tensor,
        positions: torch.Tensor,
        past: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(
            ids, attention_mask=mask, position_ids=positions, past_key_values=cache
        ).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
model = transformers.AutoModelForCausalLM.from_pretrained(
    REPOSITORY, dtype=torch.float32, attn_implementation="eager"
)
config, free = model.config, torch.export.Dim.DYNAMIC
names = [
    f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")
]
past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in names]
ids, mask = torch.ones(2, 4, dtype=torch.int64), torch.ones(2, 9, dtype=torch.int64)
torch.onnx.export(
    WithCache(model).eval(),
    (ids, mask, torch.arange(5, 9).repeat(2, 1), past),
    folder / "model.onnx",
    input_names=[
        "input_ids",
        "attention_mask",
        "position_ids",
        *(f"past_key_values.{name}" for name in names),
    ],
    output_names=["logits", *(f"present.{name}" for name in names)],
    dynamic_shapes=(*[{0: free, 1: free}] * 3, [{0: free, 2: free}] * len(names)),
    opset_version=18,
    verbose=False,
)
shutil.copyfile(hf_hub_download(REPOSITORY, "tokenizer.json"), folder / "tokenizer.json")
