"""Models on the Hugging Face Hub. Nothing else in the package reaches the network."""

from nc_onnx.hub._address import Address, is_address, likely_address
from nc_onnx.hub._fetching import Fetched, fetch, fetch_file
from nc_onnx.hub._variants import find_variants, is_named_float32

__all__ = [
    "Address",
    "Fetched",
    "fetch",
    "fetch_file",
    "find_variants",
    "is_address",
    "is_named_float32",
    "likely_address",
]
