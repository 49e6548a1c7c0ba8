"""The peers' side of W, M and streams. This runs in their environments, which lack our package.

Each module but `sockets` has `open_agent(work)`, which builds all that its peer lets runs
share, and yields a function that does one run and returns its final text.
"""
