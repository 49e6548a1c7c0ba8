"""The ways to reach a store's runs: by a supervisor in this process or another, or by none."""
