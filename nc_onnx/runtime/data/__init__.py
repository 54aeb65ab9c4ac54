"""The one reader that turns any ordinary data into feeds for a model."""

from nc_onnx.runtime.data._images import ImageFolder
from nc_onnx.runtime.data._inputs import Role, Signature
from nc_onnx.runtime.data._load import load_samples, sample_files
from nc_onnx.runtime.data._random import RandomData
from nc_onnx.runtime.data._reader import CalibrationDataReader, drain
from nc_onnx.runtime.data._recorded import recorded_samples
from nc_onnx.runtime.data._samples import Samples
from nc_onnx.runtime.data._text import TextFile, with_tokenizer

__all__ = [
    "CalibrationDataReader",
    "ImageFolder",
    "RandomData",
    "Role",
    "Samples",
    "Signature",
    "TextFile",
    "drain",
    "load_samples",
    "recorded_samples",
    "sample_files",
    "with_tokenizer",
]
