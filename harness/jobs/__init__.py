"""What each command does once its config is typed: one file a command."""
