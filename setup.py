from setuptools import find_packages, setup

IMAGES = ["pillow>=10.1"]
AUDIO = ["soundfile>=0.12", "soxr>=0.5"]
TEXT = ["tokenizers>=0.20"]
HUB = ["huggingface_hub>=0.34", *TEXT]
# Before 2.6, torch can be made to run code from a checkpoint. accelerate finds tied weights.
EXPORT = [*HUB, "optimum-onnx>=0.1", "torch>=2.6", "accelerate", "sentencepiece", *IMAGES]
YAML = ["pyyaml>=6.0.1"]
DASK = ["distributed>=2025.1"]
# Olive 0.13 imports requests without asking for it, and fails with a newer opentelemetry.
OLIVE = ["olive-ai>=0.13", "requests", "opentelemetry-sdk==1.39.1"]
OPENVINO = ["openvino>=2025.1"]
QNN = ["onnxruntime-qnn>=2.7; sys_platform != 'darwin'"]
LOADERS = ["sentence-transformers>=5", "onnxruntime-genai>=0.18", "silero-vad"]
PEERS = ["nncf>=3.4", "onnxslim", "sympy", "onnxruntime-genai>=0.18"]
RUNNERS = ["pytest>=8", "pytest-xdist>=3.5", "hypothesis>=6.100"]
PYTEST = [*RUNNERS, "filelock", *IMAGES, *AUDIO, *HUB, *YAML]
TEST = [*PYTEST, *DASK, *OPENVINO, *QNN]

setup(
    name="nc-onnx",
    version="0.2.0",
    description="Post-training quantization of ONNX models, with measured evidence",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["nc_onnx", "nc_onnx.*"]),
        "nc_onnx_algorithms",
        "nc_onnx_algorithms.auto",
        "nc_onnx_algorithms.rewrites",
    ],
    # The name "algorithms" is taken on PyPI, so the folder installs under another.
    package_dir={"nc_onnx_algorithms": "algorithms"},
    package_data={"": ["py.typed", "templates/*", "releases.json"]},
    install_requires=[
        "filelock>=3.16; sys_platform == 'win32'",
        "flatbuffers>=23",
        "jinja2>=3.1.6",  # Chat templates run in its sandbox, which had holes before.
        "ml_dtypes>=0.5",
        "numpy>=1.26",
        "onnx>=1.20",
        "onnx-ir>=1.2,<2",
        "onnxruntime>=1.23",
        "packaging>=23",
        "scipy>=1.13",
        "tqdm>=4.66",
    ],
    extras_require={
        "images": IMAGES,
        "audio": AUDIO,
        "text": TEXT,
        "hub": HUB,
        "export": EXPORT,
        "yaml": YAML,
        "dask": DASK,
        "openvino": OPENVINO,
        "qnn": QNN,
        "olive": OLIVE,
        "docs": [
            "mkdocs>=1.6,<2",
            "pygments",
            "mkdocstrings[python]",
            "griffe-sphinx",
            "ruff",
        ],
        "benchmark": [*PEERS, "matplotlib>=3.7", *TEXT, *OPENVINO, *QNN, *IMAGES],
        "test": TEST,
        "floor": [*PYTEST, "numpy==1.26.*", "onnx==1.20.*", "onnxruntime==1.23.*", "scipy==1.13.*"],
        "integration": [*TEST, *OLIVE, "optuna>=4", "scikit-learn", "skl2onnx", *EXPORT, *LOADERS],
        "dev": [*TEST, "ruff", "mypy", "import-linter", "types-tqdm", "types-PyYAML"],
    },
    entry_points={
        "console_scripts": ["nc-onnx = nc_onnx.cli:main"],
        "nc_onnx.algorithms": ["builtin = nc_onnx_algorithms"],
    },
)
