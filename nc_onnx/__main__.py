"""python -m nc_onnx"""

from nc_onnx.cli import main

raise SystemExit(main())
