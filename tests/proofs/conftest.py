import sys
from pathlib import Path

# The fuzzer and the claims of kernel authors are benchmarks too.
sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))
