"""PostgreSQL as a `Database`, for hosts that must outlive their machine."""
