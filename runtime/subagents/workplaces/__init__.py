"""Where a run works: the folder that its spawn named, and its Git worktree."""
