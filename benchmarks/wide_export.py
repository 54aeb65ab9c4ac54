"""Export the models of other tasks: python -m benchmarks.wide_export DATA ZOO [NAME ...]

The model NAME goes to ZOO/wide/NAME/model.onnx, and its inputs to ZOO/wide/NAME.npz.
Needs torch, optimum-onnx, pillow and the program espeak-ng, which spells piper's sentences.
"""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inputs import IMAGENET, Feed
from benchmarks.programs import session
from benchmarks.tasks import PASSAGES

COUNT = {"calib": 20, "eval": 40}
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WINDOW = 64


def sentences(data: Path, part: str, least: int = 40, most: int = 200) -> list[str]:
    rows = (data / "sst2" / f"{part}.tsv").read_text("utf-8").splitlines()[1:]
    texts = [row.split("\t")[1].strip().replace(" '", "'").replace(" n't", "n't") for row in rows]
    return [text for text in texts if least <= len(text) <= most]


def phonemes(data: Path, folder: Path, part: str) -> list[Feed]:
    """Both noise scales are 0, so that the voice says a sentence the same way each time."""
    table = json.loads((folder / "model.onnx.json").read_text("utf-8"))["phoneme_id_map"]
    command = ["espeak-ng", "-q", "--ipa", "-v", "en-us"]
    found = []
    for text in sentences(data, part, 35, 72)[: COUNT[part]]:
        said = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
        signs = "^" + ", ".join(said.stdout.strip().splitlines()) + "."
        ids = [i for sign in signs if sign in table for i in table[sign] + table["_"]] + table["$"]
        lengths = np.array([len(ids)])
        found.append(
            {"input": np.array([ids]), "input_lengths": lengths, "scales": np.float32([0, 1, 0])}
        )
    return found


def clips(data: Path, folder: Path, part: str) -> list[Feed]:
    """Return up to four seconds of piper's voice at 16 kHz, with noise 10 to 30 dB under it."""
    voice = fetch(folder.parent, "piper")
    speaker = session(voice / "model.onnx")
    rng = np.random.default_rng(0)
    found = []
    for feed in phonemes(data, voice, part):
        wave = speaker.run(None, feed)[0].ravel()
        wave = np.fft.irfft(np.fft.rfft(wave), len(wave) * 16000 // 22050)[:64000]
        wave = wave + rng.normal(0, wave.std() * 10 ** rng.uniform(-1.5, -0.5), len(wave))
        found.append({"input_values": ((wave - wave.mean()) / wave.std())[None].astype(np.float32)})
    return found


def photos(side: int, evaluated: int, data: Path, folder: Path, part: str) -> list[Feed]:
    files = sorted((data / "imagenet" / part).glob("*.jpg"))
    count = evaluated if part == "eval" else COUNT[part]
    chosen = files[:: len(files) // count][:count]
    images = np.stack([Image.open(file).convert("RGB").resize((side, side)) for file in chosen])
    mean, deviation = IMAGENET
    pixels = ((images / 255 - mean) / deviation).transpose(0, 3, 1, 2).astype(np.float32)
    return [{"pixel_values": image[None]} for image in pixels]


def encoded(folder: Path, texts: list[str]) -> list[Feed]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    return [
        {
            "input_ids": np.array([row.ids]),
            "attention_mask": np.array([row.attention_mask]),
            "token_type_ids": np.array([row.type_ids]),
        }
        for row in map(tokenizer.encode, texts)
    ]


def passages_and_queries(data: Path, folder: Path, part: str) -> list[Feed]:
    """A query is the first four long words of a sentence that is not among the passages."""
    texts = sentences(data, part)
    passages, queries = (PASSAGES, COUNT[part]) if part == "eval" else (16, 8)
    words = [[word for word in text.split() if len(word) > 3][:4] for text in texts[-queries:]]
    asked = [f"query: {' '.join(each)}" for each in words]
    return encoded(folder, [*(f"passage: {text}" for text in texts[:passages]), *asked])


def windows(data: Path, folder: Path, part: str) -> list[Feed]:
    texts = [f" {text}" for text in sentences(data, part)]
    ids = np.concatenate([feed["input_ids"][0] for feed in encoded(folder, texts)])
    config = json.loads((folder / "config.json").read_text("utf-8"))
    empty = np.zeros((1, config["n_head"], 0, config["n_embd"] // config["n_head"]), np.float32)
    shared = {
        "attention_mask": np.ones((1, WINDOW), np.int64),
        "position_ids": np.arange(WINDOW)[None],
    }
    for layer in range(config["n_layer"]):
        shared |= {f"past_key_values.{layer}.{kind}": empty for kind in ("key", "value")}
    return [{"input_ids": row[None], **shared} for row in ids[: 16 * WINDOW].reshape(-1, WINDOW)]


#: Each model's repository, its task for optimum or else its ONNX file, and what makes its inputs.
MODELS: dict[str, tuple[str, str, Callable[[Path, Path, str], list[Feed]]]] = {
    "piper": ("rhasspy/piper-voices", VOICE, phonemes),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "automatic-speech-recognition", clips),
    "detr": ("facebook/detr-resnet-50", "object-detection", partial(photos, 320, 48)),
    "dinov2": ("facebook/dinov2-small", "feature-extraction", partial(photos, 224, 64)),
    "e5": ("intfloat/e5-small-v2", "feature-extraction", passages_and_queries),
    "distilgpt2": ("distilbert/distilgpt2", "text-generation-with-past", windows),
}


def save_without_timm(repository: str, folder: str) -> None:
    """Save DETR with its weights in the ResNet of transformers, which needs no torchvision."""
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    def renamed(key: str) -> str:
        key = re.sub(r"(?<=conv_encoder.model.)(conv|bn)1", r"embedder.embedder.\1", key)
        key = re.sub(
            r"layer(\d)\.(\d)", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.{m[2]}", key
        )
        key = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", key)
        key = key.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
        return key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")

    config = transformers.DetrConfig(
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        backbone=None,
        backbone_config=transformers.ResNetConfig(out_features=[f"stage{i}" for i in range(1, 5)]),
        num_labels=91,
    )
    model = transformers.DetrForObjectDetection(config)
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    model.load_state_dict({renamed(key): value for key, value in weights.items()})
    model.save_pretrained(folder)
    shutil.copy(hf_hub_download(repository, "preprocessor_config.json"), folder)


def fetch(wide: Path, name: str) -> Path:
    """Download or export a model unless it is there, and return its folder."""
    folder = wide / name
    repository, task, _ = MODELS[name]
    if (folder / "model.onnx").exists():
        return folder
    if task.endswith(".onnx"):
        from huggingface_hub import hf_hub_download

        folder.mkdir(parents=True, exist_ok=True)
        for ending in (".json", ""):
            shutil.copyfile(
                hf_hub_download(repository, task + ending), folder / f"model.onnx{ending}"
            )
        return folder
    from optimum.exporters.onnx import main_export

    with tempfile.TemporaryDirectory() as scratch:
        if name == "detr":
            save_without_timm(repository, scratch)
            repository = scratch
        main_export(repository, folder, task, library_name="transformers", do_validation=False)
    return folder


def export(data: Path, wide: Path, name: str) -> None:
    folder = fetch(wide, name)
    arrays = {
        f"{part} {index} {key}": value
        for part in COUNT
        for index, feed in enumerate(MODELS[name][2](data, folder, part))
        for key, value in feed.items()
    }
    np.savez(wide / f"{name}.npz", **arrays)


if __name__ == "__main__":
    for each in sys.argv[3:] or MODELS:
        export(Path(sys.argv[1]), Path(sys.argv[2]) / "wide", each)
