"""Turns the data that users have into checked feeds for a model.

`load_samples` looks the data up in the table of sources (`_sources`). The source's reader yields
items (`_items`), which are cast and cut to the model's batch size (`_batches`), completed with the
inputs that follow from the others (`_derive`), and kept as `Samples`.
"""

from nc_onnx.data._audio import AudioFolder
from nc_onnx.data._generated import VariedText
from nc_onnx.data._images import ImageFolder
from nc_onnx.data._load import load_samples
from nc_onnx.data._random import RandomData
from nc_onnx.data._reader import CalibrationDataReader, drain
from nc_onnx.data._recorded import recorded_samples
from nc_onnx.data._samples import Samples, evenly
from nc_onnx.data._sources import declines_data, sample_files
from nc_onnx.data._text import TextFile, with_tokenizer

__all__ = [
    "AudioFolder",
    "CalibrationDataReader",
    "ImageFolder",
    "RandomData",
    "Samples",
    "TextFile",
    "VariedText",
    "declines_data",
    "drain",
    "evenly",
    "load_samples",
    "recorded_samples",
    "sample_files",
    "with_tokenizer",
]
