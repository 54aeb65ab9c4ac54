"""The one reader that turns any ordinary data into feeds for a model."""

from nc_onnx.data._images import ImageFolder
from nc_onnx.data._load import load_samples, sample_files
from nc_onnx.data._random import RandomData
from nc_onnx.data._reader import CalibrationDataReader, drain
from nc_onnx.data._recorded import recorded_samples
from nc_onnx.data._samples import Samples, evenly
from nc_onnx.data._text import TextFile, with_tokenizer

__all__ = [
    "CalibrationDataReader",
    "ImageFolder",
    "RandomData",
    "Samples",
    "TextFile",
    "drain",
    "evenly",
    "load_samples",
    "recorded_samples",
    "sample_files",
    "with_tokenizer",
]
