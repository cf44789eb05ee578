"""Other programs' files: launch scripts, training logs, MindFormers YAML and benchmark output."""
