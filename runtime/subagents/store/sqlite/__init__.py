"""The store on SQLite. No SQL appears outside this package."""
