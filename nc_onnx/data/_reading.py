"""What the readers of data are given, and the items that they yield."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx_ir as ir

from nc_onnx.data._samples import WrittenText
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.pieces import leave_weights_in_place
from nc_onnx.graph.spill import is_huge
from nc_onnx.interface.model_files import ModelFiles
from nc_onnx.interface.signature import Signature
from nc_onnx.interface.tokens import PadToken, pad_token
from nc_onnx.runtime.session import RuntimeOptions, Session

#: The keys and column names that hold a sample's label.
LABEL_KEYS = ("label", "labels")


@dataclass
class Item:
    """One sample or one batch, on its way from a reader to the samples."""

    #: The values by input name.
    values: dict[str, Any]
    label: Any = None
    #: Where it came from, such as a file and a line, for messages.
    origin: str = ""


@dataclass
class Reading:
    """One reading of data for one model: what its readers need to know, and what they report."""

    model: ir.Model
    #: How to run the model, for the readers that have to.
    options: RuntimeOptions
    model_files: ModelFiles = field(default_factory=ModelFiles)
    #: Whether a value that lacks only the batch axis gets one.
    add_batch_axis: bool = True
    #: The most batches that will be taken, if there is a limit.
    limit: int | None = None
    #: Whether the user made the inputs. Otherwise a reader did, and none can be said to be lacking.
    has_given_inputs: bool = True
    #: What the user is told about how the data was read. The keys are an ordered set.
    notices: dict[str, None] = field(default_factory=dict)
    #: Set by the reader that has the model write its own text.
    written: WrittenText | None = None

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.model)

    @cached_property
    def pad_token(self) -> PadToken | None:
        return pad_token(self.model_files)

    def notice(self, text: str | None) -> None:
        """Tell the user `text` once, however often it comes up. An empty text is dropped."""
        if text:
            self.notices[text] = None

    def open_session(self) -> Session:
        """Open the model to run it. The weights of a huge one are read from where they lie."""
        model = self.model
        if is_huge(model):
            model = copy_model(model)
            leave_weights_in_place(model)
        return Session(model, self.options)
