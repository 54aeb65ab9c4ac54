"""The store of fitted weights, which sees to it that no weight is fitted twice."""

from __future__ import annotations

from nc_onnx.fitting.context import Context
from nc_onnx.fitting.shared_weights import SharedWeights
from nc_onnx.fitting.stages import Job, Stage, run_stage, stages_of
from nc_onnx.fitting.work_folder import WorkFolder
from nc_onnx.numerics.weights import QuantizedWeight
from nc_onnx.quantizer.plan import Plan, WeightKey


class WeightStore:
    """Runs the ROUND stage of one fit, for only those weights that it cannot look up.

    A weight may be known from an earlier model of the same fit, from an earlier file of the same
    folder, or from an interrupted run that had the same work folder.

    Args:
        shared: The weights of the folder's earlier files, if they are to be shared.
        folder: The work folder, if the run has one.
    """

    def __init__(self, shared: SharedWeights | None, folder: WorkFolder | None) -> None:
        self._shared = shared
        self._folder = folder
        #: The weights in other forms than the fit's own. None stands for rounding to nearest.
        self._other_forms: dict[WeightKey, QuantizedWeight | None] = {}

    def round_all(self, context: Context, jobs: list[Job]) -> None:
        """Give each layer of a fit's own plan its integers."""
        adopted = self._shared.adopt(context) if self._shared else set()
        rounding = [job for job in jobs if Stage.ROUND in stages_of(job[0])]
        rounding.sort(key=lambda job: -job[1].priority)
        files = self._folder.files_of(context, len(rounding)) if self._folder else None
        for number, job in enumerate(rounding):
            resumed = files[number].resume(context, job[1].name, adopted) if files else set()
            with context.rounding(adopted | resumed, files[number].save if files else None):
                run_stage(context, [job], Stage.ROUND)
        if self._shared:
            self._shared.keep(context, adopted)

    def round_changed(self, context: Context, own: Plan, jobs: list[Job]) -> None:
        """Round the layers that have another form in `context` than in the fit's `own` plan."""
        weights = context.plan.fitted_weights
        layers = context.layers()
        changed = {
            layer.name: (layer.key, spec)
            for layer in layers
            if (spec := context.plan.weight_spec(layer)) and spec != own.weight_spec(layer)
        }

        def take_known() -> None:
            known = {key: self._other_forms.get(key) for key in changed.values()}
            weights.clear()
            weights.update({key: weight for key, weight in known.items() if weight})
            weights.update(own.fitted_weights)

        take_known()
        if new := {name for name, key in changed.items() if key not in self._other_forms}:
            with context.rounding({layer.name for layer in layers} - new):
                run_stage(context, jobs, Stage.ROUND)
            self._other_forms.update({changed[name]: weights.get(changed[name]) for name in new})
            take_known()  # A step that ignores `select` has rounded the other layers again too.
