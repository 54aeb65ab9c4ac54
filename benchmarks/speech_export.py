"""Export whisper-tiny and t5-small as optimum's folders: python -m benchmarks.speech_export ZOO

Needs torch, optimum-onnx and the program espeak-ng, which speaks whisper's clips.
"""

from __future__ import annotations

import io
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly

from benchmarks.programs import EncoderDecoder

MODELS = {
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "t5": ("google-t5/t5-small", "text2text-generation-with-past"),
}
VOICES, LANGUAGES = ("en-us", "en-gb", "en-us+f3", "en-gb+m3"), ("German", "French")
CLIPS, SAMPLE_RATE = 8, 16000
# Each subject goes with each deed of its part, and the two parts share neither.
PHRASES = {
    "calib": (
        ("The baker", "A tired student", "Our new manager", "Her youngest brother"),
        (
            "carried two heavy boxes up the stairs",
            "never answers the telephone after dinner",
            "will travel to the capital next spring",
            "asked why the market had closed so early",
        ),
    ),
    "eval": (
        ("My uncle", "The bus driver", "A famous painter", "The woman next door"),
        (
            "found a silver ring under the carpet",
            "reads the newspaper on the balcony",
            "has sold the farm to a foreign company",
            "could not remember the name of the hotel",
            "is learning to cook rice and beans",
            "wrote an angry message to the mayor",
            "wants to borrow a ladder until Tuesday",
            "walked home slowly through the storm",
        ),
    ),
}


def export(zoo: Path) -> None:
    from optimum.exporters.onnx import main_export

    for name, (model, task) in MODELS.items():
        if not (zoo / name / EncoderDecoder.FILES[1]).exists():
            main_export(model, zoo / name, task=task, do_validation=False)
        for path in (zoo / name).glob("*.onnx"):
            if path.name not in EncoderDecoder.FILES:  # the merged decoder replaces two others
                path.unlink()


def spoken(text: str, voice: str) -> np.ndarray:
    command = ["espeak-ng", "--stdout", "-s150", "-v", voice, text]
    wave = subprocess.run(command, capture_output=True, check=True).stdout
    rate, audio = wavfile.read(io.BytesIO(wave))
    return np.asarray(resample_poly(audio / 32768, SAMPLE_RATE, rate))


def write_inputs(zoo: Path) -> None:
    from transformers import AutoTokenizer, WhisperFeatureExtractor

    mel = WhisperFeatureExtractor.from_pretrained(zoo / "whisper")
    tokenizer = AutoTokenizer.from_pretrained(zoo / "t5")
    for part, phrases in PHRASES.items():
        sentences = [f"{subject} {deed}." for subject, deed in product(*phrases)]
        texts = [" ".join(group) for group in np.array_split(sentences, CLIPS)]
        clips = [spoken(text, VOICES[i % len(VOICES)]) for i, text in enumerate(texts)]
        features = mel(clips, sampling_rate=SAMPLE_RATE).input_features
        np.savez(zoo / f"whisper.{part}.npz", *np.asarray(features, np.float32))
        prompts = [
            f"translate English to {LANGUAGES[i % len(LANGUAGES)]}: {sentence}"
            for i, sentence in enumerate(sentences)
        ]
        np.savez(zoo / f"t5.{part}.npz", *map(np.int64, tokenizer(prompts).input_ids))


if __name__ == "__main__":
    if not shutil.which("espeak-ng"):
        sys.exit("espeak-ng speaks whisper's clips, and is not on the PATH. Install it first.")
    export(Path(sys.argv[1]))
    write_inputs(Path(sys.argv[1]))
