"""What a run found: its stored form, the verdicts on it, and its renderings. Imports no torch."""
