"""An ordinary speech-to-text program, which knows nothing of nc_onnx, and how to quantize for it:

    pip install "optimum-onnx[onnxruntime]"
    optimum-cli export onnx --model openai/whisper-tiny whisper
    nc-onnx record -o calls -- python examples/transcribe.py whisper clips/*.wav
    nc-onnx quantize whisper -o whisper-int8 --data calls
    python examples/transcribe.py whisper-int8 clips/*.wav

The clips are eight or more 16-bit mono WAV files of English speech, of up to 30 seconds each.
"""

import sys

from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import WhisperProcessor

RATE = 16000

folder, *clips = sys.argv[1:]
processor = WhisperProcessor.from_pretrained(folder)
model = ORTModelForSpeechSeq2Seq.from_pretrained(folder)
for clip in clips:
    rate, audio = wavfile.read(clip)
    audio = resample_poly(audio / 32768, RATE, rate)
    features = processor(audio, sampling_rate=RATE, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", task="transcribe")
    print(processor.decode(tokens[0], skip_special_tokens=True).strip())
