"""How long a group takes to form, to form again without its first member, and to take in a newcomer.

The launchers run without workers, in one process, and talk to a real rendezvous over loopback. Each row has the three
times in that order.
"""

import asyncio

from tests.support.agents import form_and_reform
from tests.support.job import Job


def measure(folder):
    for count in (8, 32, 64):
        job = Job(folder / str(count), folder / "run", nodes=f"{count // 2}:{count}")
        try:
            job.wait_for_output("Listening")
            *seconds, _ = asyncio.run(form_and_reform(job.id, job.port, count))
        finally:
            job.rendezvous.kill()
        yield f"{count} launchers", ", ".join(f"{value:.2f} s" for value in seconds)
