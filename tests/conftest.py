import os

# The tests' matrices are tiny, and idle BLAS threads would spin on the other workers' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# These need large libraries or downloads, and run only when their folder is named.
collect_ignore = ["integration"]
