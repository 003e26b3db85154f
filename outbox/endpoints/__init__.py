"""One attempt: sends one event to one endpoint, and says what came of it."""
