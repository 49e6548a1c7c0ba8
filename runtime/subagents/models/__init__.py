"""Models: the protocol, the wire back ends, the embedded engine and prices."""
