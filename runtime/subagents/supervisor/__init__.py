"""The supervisor actor. `actor.py` is the way in; docs/design.md says what each file is for."""
