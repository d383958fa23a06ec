"""The networks of both methods, and their losses."""
