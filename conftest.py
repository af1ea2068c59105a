import os

# It must be set before anything asks torch about CUDA. `make check-gpu` has the checks that need a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Two workers and their subprocesses share the cores, where idle threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
