"""What a worker does with a claim: start it, send the event, record the outcome."""
