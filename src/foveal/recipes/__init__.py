"""The schema, presets and automatic choices: the only place that assembles a run."""
