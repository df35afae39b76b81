import subprocess
import sys


def test_the_fork_server_has_loaded_the_engine():
    """The fork server ignores an ImportError, so a wrong name would only make every worker start slowly."""
    check = "import gc, sys, genk8s_trainers.launcher.preload; print(gc.isenabled(), 'torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).split() == ["True", "True"]
