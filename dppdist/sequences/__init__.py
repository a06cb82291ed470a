"""Sequential models: a choice in each segment, repelled by the choice in the one before."""
