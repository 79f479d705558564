"""The engine's half that runs on the device: `step` is the program, and `runner` owns its arrays."""
