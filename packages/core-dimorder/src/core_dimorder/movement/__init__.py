"""Forms of moving data that several backends need, in plain torch. Import them by module."""
