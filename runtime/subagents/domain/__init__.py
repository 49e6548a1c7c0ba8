"""What a run, a transcript and an announce are. Pure: no trio, no clock, no I/O."""
