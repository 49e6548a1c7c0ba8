"""Kills a busy host again and again, and checks from outside that nothing was lost or doubled."""
