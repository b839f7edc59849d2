"""A dispatcher without fencing, to prove that the audit can fail. Never run it elsewhere."""

import os
import re
import sys
import threading

import django

READY = "Fencing is off."
_FENCE = (
    r"AND request\.epoch = report\.epoch",
    r"AND \(report\.worker_id, report\.generation\) = \([^)]*\)",
)


def main() -> None:
    if not os.environ.get("INFERENCEFLOW_DRILL"):
        sys.exit("Only `inferenceflow drill --without-fencing` starts this, on its scratch stack.")
    django.setup()
    from scheduling.dispatcher import loop, settlement

    for condition in _FENCE:
        settlement._ACCEPT, count = re.subn(condition, "", settlement._ACCEPT)
        if count != 1:
            sys.exit(f"Settlement no longer has the condition {condition}")
    print(READY, flush=True)
    loop.run_forever(threading.Event())


if __name__ == "__main__":
    main()
