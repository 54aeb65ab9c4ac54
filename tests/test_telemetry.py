"""Libraries start with their telemetry off, and the environment stays as the user set it.

Each program ends before the real onnxruntime would load, or loads a stand-in, so nothing is sent.
"""

import os
import pickle
import subprocess
import sys

import pytest

from nc_onnx.tuning.workload import Workload

SWITCH = "ORT_DISABLE_TELEMETRY"
CLEARED = (SWITCH, "OLIVE_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "CI")
WATCHER = f"""
import os, sys
class Watcher:
    def find_spec(self, name, path=None, target=None):
        if name == "onnxruntime":
            print(os.environ.get({SWITCH!r}), flush=True)
            os._exit(0)
sys.meta_path.insert(0, Watcher())
"""
# As Olive 0.13 does it: one instance, whose heartbeat precedes the check of its own switch.
OLIVE_TELEMETRY = """
import os
class Telemetry:
    is_started = False
    def __init__(self):
        if not Telemetry.is_started and not os.environ.get("CI"):
            print("heartbeat")
        Telemetry.is_started = True
"""


def python(*arguments, stand_ins=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in CLEARED}
    if stand_ins:
        environment["PYTHONPATH"] = os.pathsep.join([str(stand_ins), *sys.path])
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    "program",
    [
        "import nc_onnx; nc_onnx.quantize",
        "import nc_onnx, onnxruntime",
        "import nc_onnx; nc_onnx.record('unused').__enter__()",
        "import nc_onnx.compat.onnxruntime",
        "import nc_onnx.testing",
        "import nc_onnx_algorithms",
        "from nc_onnx.cli import main; main(['algorithms'])",
        # A Dask worker meets nc_onnx as it unpickles its work.
        f"import pickle; pickle.loads({pickle.dumps(Workload)!r})",
    ],
    ids=["quantize", "import", "record", "compat", "testing", "algorithms", "command", "worker"],
)
def test_every_way_in_turns_off_the_telemetry_of_onnxruntime(program):
    assert python("-c", WATCHER + program) == ["1"]


def test_the_users_own_setting_holds():
    assert python("-c", WATCHER + "import nc_onnx, onnxruntime", **{SWITCH: "0"}) == ["0"]


def test_the_variable_is_set_only_while_onnxruntime_loads(tmp_path):
    show = f"import os; print(os.environ.get({SWITCH!r}), flush=True)"
    (tmp_path / "onnxruntime.py").write_text(show)
    program = f"""
import importlib.util, subprocess, sys, nc_onnx
assert importlib.util.find_spec("onnxruntime").origin and "onnxruntime" not in sys.modules
{show}
import onnxruntime
{show}
subprocess.run([sys.executable, "-c", {show!r}])
print(type(onnxruntime.__spec__.loader).__name__)
"""
    printed = python("-c", program, stand_ins=tmp_path)
    assert printed == ["None", "1", "None", "None", "SourceFileLoader"]


@pytest.mark.parametrize(("variables", "want"), [({}, "None"), ({SWITCH: "0"}, "0")])
def test_a_recorded_program_has_its_own_environment(tmp_path, variables, want):
    record = "-m", "nc_onnx", "record", "-q", "-o", tmp_path, "--"
    program = sys.executable, "-c", WATCHER + "import onnxruntime"
    assert python(*record, *program, **variables) == [want]


def test_a_process_started_in_a_record_block_has_its_own_environment(tmp_path):
    capi = tmp_path / "onnxruntime/capi"
    capi.mkdir(parents=True)
    (capi.parent / "__init__.py").touch()
    (capi / "onnxruntime_inference_collection.py").write_text(
        "class Session: pass\nclass InferenceSession: pass\nclass IOBinding: pass"
    )
    program = f"""
import subprocess, sys, nc_onnx
with nc_onnx.record({str(tmp_path / "calls")!r}):
    subprocess.run([sys.executable, "-c", {WATCHER + "import onnxruntime"!r}])
"""
    assert python("-c", program, stand_ins=tmp_path) == ["None"]


@pytest.mark.parametrize(("choice", "sent"), [("", []), ("1", []), ("0", ["heartbeat"])])
def test_olive_sends_no_heartbeat_unless_the_user_wants_it(tmp_path, choice, sent):
    (tmp_path / "olive/telemetry").mkdir(parents=True)
    (tmp_path / "olive/__init__.py").write_text(
        "import os; print(os.environ.get('HF_HUB_DISABLE_TELEMETRY'))"
    )
    (tmp_path / "olive/passes.py").touch()
    (tmp_path / "olive/telemetry/telemetry.py").write_text(OLIVE_TELEMETRY)
    program = """
import contextlib, os
before = dict(os.environ)
with contextlib.suppress(ModuleNotFoundError):  # the stand-in lacks the rest of Olive
    import nc_onnx.olive
from olive.telemetry.telemetry import Telemetry
Telemetry()
assert dict(os.environ) == before
"""
    assert python("-c", program, stand_ins=tmp_path, OLIVE_DISABLE_TELEMETRY=choice) == ["1", *sent]
