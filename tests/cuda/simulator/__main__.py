"""Run a command on simulated GPUs: python -m tests.cuda.simulator 2 python train.py +experiment=gpt_bytes"""

import os
import subprocess
import sys
import tempfile

from tests.cuda import simulator

if len(sys.argv) < 3 or not sys.argv[1].isdigit():
    sys.exit(__doc__)
if reason := simulator.obstacle():
    sys.exit(f"GPUs cannot be simulated here: {reason}.")
with tempfile.TemporaryDirectory() as folder:
    status = subprocess.call(sys.argv[2:], env=simulator.environment(os.environ, int(sys.argv[1]), folder))
    sys.exit(status or "\n".join(simulator.faults(folder)) or 0)
