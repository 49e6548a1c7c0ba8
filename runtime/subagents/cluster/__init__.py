"""Runs children on the workers of a Ray cluster."""
