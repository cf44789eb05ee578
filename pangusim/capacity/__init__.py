"""How many devices a training run needs and how long it takes, with failures and checkpoints counted."""
