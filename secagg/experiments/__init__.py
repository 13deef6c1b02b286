"""Running a config, or a sweep of them, on the engine that it names."""
