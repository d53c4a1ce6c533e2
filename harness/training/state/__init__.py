"""What a Trainer saves: its progress, each entry of a checkpoint, and the code that writes and loads them."""
