"""Recognise the files of a folder that hold its models' float weights in another format."""

from __future__ import annotations

import contextlib
import mmap
import re
import zipfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath

import onnx_ir as ir

from nc_onnx.data import evenly
from nc_onnx.errors import ModelError, NcOnnxError
from nc_onnx.files import read_document, reason
from nc_onnx.graph.skeleton import make_skeleton, tensor_bytes
from nc_onnx.graph.source import Source
from nc_onnx.run.folder import Folder, lies_in

# What transformers, diffusers and optimum call a model's weights, a shard of them, or their index.
_STANDARD_NAME = re.compile(
    r"((diffusion_)?pytorch_|tf_|flax_|rust_|openvino_|adapter_)?model"
    r"([.-]\w+)*?(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack|ot|pt|pth|ckpt)(\.index\.json)?"
)
# The endings of formats that hold nothing but networks.
_FORMAT = re.compile(
    r".*\.(safetensors|pt|pth|pth\.tar|pte|torchscript|ckpt|h5|hdf5|keras|pb|data-\d+-of-\d+"
    r"|msgpack|ot|gguf|tflite|mlmodel|mlpackage/.*|ort|engine|caffemodel|weights|pdi?params|nemo)"
)
_GGML_MAGIC = b"lmgg"
# A file that is smaller than this share of the largest model cannot hold its weights, even at
# 4 bits. It may be something that the program loads, such as a speaker's embedding.
_SMALLEST_SHARE = 0.1
# A file of any other format is searched for this many runs of this many bytes of a model's weights.
_PROBES = 8
_PROBE_BYTES = 32


class Checkpoints:
    """Tells float checkpoints by their name, their format or their content.

    Args:
        folder: The input folder.
        loaded: Each of its models, and what was read for it.
    """

    def __init__(self, folder: Folder, loaded: Mapping[str, tuple[ir.Model, Source]]) -> None:
        self._folder = folder
        self._models = [model for model, _ in loaded.values()]
        self._least_bytes = _SMALLEST_SHARE * max(source.size for _, source in loaded.values())
        self._near_models = {above for name in loaded for above in PurePosixPath(name).parents}
        self._modules = _loaded_modules(folder)

    def is_one(self, name: str) -> bool:
        """Whether the folder's file of this name, which is no model's own, is a checkpoint."""
        place = PurePosixPath(name)
        file = self._folder.path / name
        if lies_in(name, self._modules):
            return False
        if place.parent in self._near_models and _STANDARD_NAME.fullmatch(place.name.lower()):
            return True
        if file.stat().st_size < self._least_bytes:
            return False
        try:
            return bool(_FORMAT.fullmatch(name.lower())) or self._holds_weights(file)
        except OSError as error:
            raise ModelError(f"Cannot read {file}: {reason(error)}.") from error

    def _holds_weights(self, file: Path) -> bool:
        if file.suffix.lower() == ".bin" and file.with_suffix(".xml").is_file():  # OpenVINO's pair.
            return True
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            if any(member.endswith("data.pkl") for member in archive.namelist()):  # It is torch's.
                return True
        with (
            open(file, "rb") as opened,
            mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            is_ggml = data[: len(_GGML_MAGIC)] == _GGML_MAGIC
            return is_ggml or any(data.find(probe) >= 0 for probe in self._probes)

    @cached_property
    def _probes(self) -> set[bytes]:
        """Bytes from the middle of some float matrices, varied enough to be found nowhere else."""
        probes = set()
        for model in self._models:
            tensors = make_skeleton(model).weights
            matrices = [t for t in tensors if t.dtype.is_floating_point() and len(t.shape) > 1]
            for number in evenly(range(len(matrices)), _PROBES):
                content = tensor_bytes(matrices[number])
                probe = content[content.size // 2 :][:_PROBE_BYTES].tobytes()
                if len(set(probe)) > _PROBE_BYTES // 2:
                    probes.add(probe)
        return probes


def _loaded_modules(folder: Folder) -> list[str]:
    """The subfolders whose weights sentence-transformers loads beside the ONNX model."""
    try:
        paths = [module["path"] for module in read_document(folder.path / "modules.json")]
    except (NcOnnxError, KeyError, TypeError):  # There is no such file, or it is another tool's.
        return []
    return [path for path in paths if not any(lies_in(name, [path]) for name in folder.models)]
