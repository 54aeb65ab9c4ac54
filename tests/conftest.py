import os

# The tests' matrices are tiny, and idle BLAS threads would spin on the other workers' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
