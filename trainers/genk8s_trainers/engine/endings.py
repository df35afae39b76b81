"""What an exception in a worker means for its attempt and its job."""

import logging
import sys

from genk8s_trainers.distributed.world import GroupBrokenError, is_peer_failure
from genk8s_trainers.engine.replicas import ReplicasDifferError
from genk8s_trainers.engine.saver import CannotSaveError
from genk8s_trainers.errors import Genk8sError, MissingGpuError, UserError
from genk8s_trainers.runs.attempts import Ending, Failure, SupersededError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.store import StoreError
from genk8s_trainers.utils.tracebacks import located, own_frames_first

log = logging.getLogger(__name__)

_LONGEST_QUOTE = 200


def ending_for(error: BaseException, rank: int | None, step: int | None) -> Ending:
    if isinstance(error, GroupBrokenError) or is_peer_failure(error):
        if not str(error):
            return Ending(None)
        log.warning("Lost the other ranks: %s", str(error).partition("\n")[0][:_LONGEST_QUOTE])
        return Ending(None, Failure(str(error), rank, step))
    if isinstance(error, SupersededError):
        return Ending(Cause.SUPERSEDED)
    if isinstance(error, ReplicasDifferError):
        return Ending(Cause.CORRUPT, Failure(str(error), error.rank, step), is_culprit=error.is_culprit)
    if isinstance(error, Genk8sError):
        # Neither a refusal by the store nor a missing GPU is the user's mistake here. Both worked when this attempt
        # began, and may work in the next.
        is_mistake = isinstance(error, UserError) and not isinstance(error, StoreError | MissingGpuError)
        is_fatal = is_mistake or isinstance(error, CannotSaveError)
        return Ending(Cause.ERROR, Failure(str(error), rank, step), is_mistake, is_fatal)
    trace = own_frames_first(error)
    print(trace, end="", file=sys.stderr)
    return Ending(Cause.ERROR, Failure(located(error), rank, step, trace))
