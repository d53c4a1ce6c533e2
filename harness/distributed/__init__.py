"""Starting or joining ranks, talking among them, and ending the job when one fails."""
