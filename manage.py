#!/usr/bin/env python
"""The `inferenceflow` command, under the name that Django's users expect."""

from inferenceflow.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
