"""A run: who records it, who schedules it, and the workers that do it."""
