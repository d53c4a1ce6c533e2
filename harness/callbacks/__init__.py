"""What a callback is (base.py), and those that ship. They use only the public methods of `harness.Trainer`."""
