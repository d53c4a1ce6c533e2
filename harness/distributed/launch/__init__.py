"""Starting or joining ranks, and supervising them until they exit."""
