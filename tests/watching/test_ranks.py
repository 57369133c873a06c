import json
import os
import subprocess
import sys
from pathlib import Path


def test_two_ranks_agree_on_weights_and_differ_in_data():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    script = Path(__file__).with_name("ranks.py")
    result = subprocess.run([*torchrun, *meeting, script], capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    expected = [["passed"], ["failed", "ranks.weights-differ"], ["failed", "ranks.same-data"]]
    assert json.loads(result.stdout.splitlines()[-1]) == expected
