"""What an endpoint can be: its options, and a folder for each kind, with its spec and sender."""
