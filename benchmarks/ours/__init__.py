"""Our side of every workload, through the public API, with policy, validation and a sink on."""
