"""Events: their states, claiming them, finding them and removing them."""
