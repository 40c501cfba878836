"""Run a lowered program: on the runtime, through an emulator's relay, and against a clock."""
