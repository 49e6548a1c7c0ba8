"""The supervisor actor, in parts that share one task. No handler here ever waits."""
