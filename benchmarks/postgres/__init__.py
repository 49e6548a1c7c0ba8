"""PostgreSQL under faults and under load, on servers that these programs start."""
