"""What both jobs tell the test, and how they let it choose the step at which a request comes."""

import hashlib
import os
import time

from spanloom_job import _url


def wait_if_due(callback, step):
    """In run N, holds the Nth step of $HOLD until the request has come."""
    holds = os.environ["HOLD"].split()[int(os.environ["SPANLOOM_ATTEMPT"]) - 1 :]
    if holds and step == int(holds[0]) and os.environ.get("RANK", "0") == "0":
        print("held")
        while not callback._checkpoints._listener.requested:
            time.sleep(0.02)


def deafen_other_ranks():
    """Only rank 0 hears a request, so the others stop only if the ranks agree."""
    if os.environ.get("RANK", "0") != "0":
        _url.Listener.start = lambda _: None


def note(*facts):
    print("\nnote", *facts)


def note_weights(model):
    digest = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters()))
    note("weights", digest.hexdigest())
