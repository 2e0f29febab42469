"""Runs inside the job's Python processes, loaded by path under the name `_rankwatch_probe`.

Python 3.8+, standard library only, relative imports only. It never imports torch and never touches CUDA.
"""
