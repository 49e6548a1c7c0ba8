"""`python -m subagents` is the `subagents` command."""

import sys

from subagents.cli import main

sys.exit(main())
