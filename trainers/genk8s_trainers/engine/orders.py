"""What a rank is told about one attempt, by its launcher or by a signal."""

import dataclasses
import threading
from concurrent.futures import Future

from genk8s_trainers.runs.causes import Cause


@dataclasses.dataclass
class Orders:
    """Any thread may give them, at any time."""

    is_in_place: bool = False
    """Whether some rank holds the state in memory, so that the store is not read."""
    after: Cause | None = None
    """Why the attempt before ended."""
    fault: str | None = None
    """The message of its failure, if this node knows it."""
    attempt: Future[int] = dataclasses.field(default_factory=Future)
    """The attempt's number. In place it comes only once the store has taken the claim, and training does not wait."""
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)
    """End with the step under way."""
    save: threading.Event = dataclasses.field(default_factory=threading.Event)
    """Store that step too, because no group is ready to go on from it."""
    hurry: threading.Event = dataclasses.field(default_factory=threading.Event)
    """A node is about to go, so the stop waits for neither a start-up nor an evaluation."""
    broken: threading.Event = dataclasses.field(default_factory=threading.Event)
    """Wait for the other ranks no longer."""
    has_hung: threading.Event = dataclasses.field(default_factory=threading.Event)
    """This rank is the one that hangs."""

    @classmethod
    def for_attempt(cls, number: int) -> "Orders":
        orders = cls()
        orders.attempt.set_result(number)
        return orders

    def ask_to_stop(self, must_save: bool = True, must_hurry: bool = True) -> None:
        # `stop` comes last, so that a step which sees it sees the others too.
        for event, is_wanted in ((self.save, must_save), (self.hurry, must_hurry), (self.stop, True)):
            if is_wanted:
                event.set()
