"""`inspect`: what a stage made, in the terminal, as JSON Lines or as a page."""
