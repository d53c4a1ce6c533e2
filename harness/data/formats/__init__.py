"""Reading users' files, and caching what is derived from them."""
