import os
import sys

# The tests' matrices are tiny, and idle BLAS threads would spin on the other workers' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# No test sends usage data: onnxruntime has a switch, and OpenVINO does without this package.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

# These need large libraries or downloads, and run only when their folder is named.
collect_ignore = ["arm", "integration"]
