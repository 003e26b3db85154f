"""What an operator asks of a deployment: its status, its health, its metrics and a diagnosis."""
