import time

import psutil
import pytest

from tests.support.job import RECIPE


@pytest.mark.chaos
def test_memory_levels_off_over_100_saves_to_a_slow_store(new_job, out, proxy):
    job = new_job(out, "checkpoint.keep_every=3", recipe=(*RECIPE, "ballast_mib=8"))
    job.switch("slow").unlink()
    node, resident = job.add_node(), []

    def slow(exchange):
        if exchange.writes_checkpoint and "/derived-" in exchange.path:
            time.sleep(0.2)
            resident.append(sum(child.memory_info().rss for child in psutil.Process(node.popen.pid).children(True)))

    proxy.rule = slow
    assert node.exit_code(400) == 0
    growth = max(resident[50:]) - max(resident[:50])
    print(f"Resident memory grew by {growth / 2**20:.1f} MiB between the first and the last 50 saves.")
    assert len(resident) == 100
    # Keeping each snapshot would add 400 MiB.
    assert growth < 24 * 2**20
