"""How a job starts and ends: one rank's life, and the launcher of many."""
