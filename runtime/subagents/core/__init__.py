"""Pure data and decisions: no trio, no clock, no I/O."""
