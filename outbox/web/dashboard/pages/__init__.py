"""One module for each page, with the actions that its forms post to."""
