"""A quantized model on its way to verification, with all that is known about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.fitting.fitted import Fitted, Offer
from nc_onnx.fitting.integer_io import with_float_io
from nc_onnx.fitting.settings import Settings
from nc_onnx.numerics.grid import TensorScale
from nc_onnx.report.model import Report
from nc_onnx.run.holding_out import Split
from nc_onnx.runtime.spool import KeyedSpool


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
    """A finished model: one that we built, a tuning run's best, or another tool's."""

    model: ir.Model
    #: What was known before verification: the sizes, and any recipe, forms and warnings.
    report: Report
    settings: Settings
    #: The float model. None if fitting has used it up, since nothing is to be compared to it.
    reference: ir.Model | None
    #: Gives the float model in its normalised form, in which its layers can be found.
    normalized: Callable[[], ir.Model]
    #: The samples to verify on, if there are any.
    split: Split | None
    #: The float graph's name for each node that was renamed, if the model was built from a plan.
    origins: Mapping[str, str] | None = None
    #: Gives the fit that the model was built from, if it was built from a plan.
    fitted: Callable[[], Fitted] | None = None
    #: The multiply-adds of one batch, if that fit has counted them.
    work_per_batch: float = 0.0
    #: The float model's runs that its search has made, if it made any.
    float_runs: KeyedSpool | None = None
    #: Gives the model as it was before the FINISH stage, whose tensors match the fit's.
    unfinished: Callable[[], ir.Model] | None = None
    #: The faster models that the user could ask for.
    offers: Sequence[Offer] = ()
    #: These give what a result offers, and are called only if the user asks for that.
    statistics: Callable[[], Statistics] = Statistics
    activations: Callable[[], Mapping[str, TensorScale]] = dict
    #: Whether its weights were fitted to samples, on which it then looks better than it is.
    is_fitted: bool = False
    #: False if the search for its forms could not reach the loss that its recipe asks for.
    meets_budget: bool = True
    #: Whether that search has measured this very model, and found it within that loss.
    is_known_good: bool = False
    #: Whether the samples were given only for verification, so that all of them are used.
    verifies_all: bool = False
    #: Whether it is the float model itself, as for a folder's file with nothing to quantize.
    is_unchanged: bool = False

    @cached_property
    def judged(self) -> ir.Model:
        """The model, with float inputs and outputs wherever the float model has those."""
        if self.reference is None:
            return self.model
        return with_float_io(self.model, self.report.integer_io, self.reference)
